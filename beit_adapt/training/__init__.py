"""The one training loop and what keeps a run alive."""
