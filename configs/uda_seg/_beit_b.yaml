# BEiT's own segmentation rates for a fine-tuned backbone. Add --config from_pretrained for one that is only pretrained.
# The new head learns ten times as fast, as DAFormer's does; BEiT's own has the backbone's rate.
__include__: _streets.yaml
backbone: microsoft/beit-base-patch16-224
architecture: beit_b
train:
  lr: 3.0e-5
  layer_decay: 0.9
  weight_decay: 0.05
