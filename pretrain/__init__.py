"""BEiT pretraining: masked-image modelling on DALL-E tokens."""
