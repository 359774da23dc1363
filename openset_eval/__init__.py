"""VisDA-2021 open-set evaluation and label-free adaptation."""
