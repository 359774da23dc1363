# VFM-UDA's settings (Englert et al. 2024): no HRDA and no feature distance. Those not given here are DAFormer's.
method: daformer
backbone: facebook/dinov2-base
architecture: dinov2_b
crop: 1024
head:
  decoder: light
mic:
  enabled: true
  masking: tokens
train:
  steps: 40000
  batch_size: 8
  micro_batch_size: 2
  lr: 5.0e-6
  head_lr_scale: 10
  eval_every: 4000
