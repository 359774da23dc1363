backbone: facebook/dinov2-small
pooling: token
crop_ratio: 1.0
drop_path: 0.0
augment: {min_crop_scale: 0.4, mixup: 0, cutmix: 0, erasing: 0}
unknown: {share: 0.125}
high_resolution: {size: null}
train:
  steps: 100
  batch_size: 16
  micro_batch_size: 16
  lr: 4.0e-6
  head_lr_scale: 500
  layer_decay: 0.8
  min_lr: 0
  warmup: 0.1
