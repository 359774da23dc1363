# Your own few hundred images with DINOv2-small, in minutes on a CPU. Ours: see docs/figures.md for what it scores.
#   python finetune/run.py --config small --data IMAGES --out RUN
backbone: facebook/dinov2-small
pooling: token
crop_ratio: null  # a centre crop would lose the ends of wide images
balance_classes: true
drop_path: 0.0
augment:
  min_crop_scale: 0.4
  mixup: 0
  cutmix: 0
  erasing: 0
unknown:
  share: 0.125
high_resolution:
  size: null
train:
  steps_per_class: 3
  batch_size: 16
  micro_batch_size: 16
  lr: 4.0e-6  # faster, and the backbone forgets what lets it carry over to other domains
  head_lr_scale: 100  # a head that fits the source closely carries over worse
  layer_decay: 0.8
  min_lr: 0
  warmup: 0.1
