# Your own few hundred images with DINOv2-small, in minutes on a CPU. Ours: see docs/figures.md for what it scores.
#   python uda_seg/train.py --config small --source DIR --target DIR --classes FILE --out RUN
backbone: facebook/dinov2-small
method: daformer  # in a run this short, cross-domain attention costs half as much again and gains nothing
crop: 224  # HRDA at 320 scores the same in a third more time
source_size: 540
drop_path: 0.0
class_balance: 0.3  # a short run needs some to get to the small classes; more, and they spill over their edges
head:
  decoder: light
  channels: 64
rare_classes:
  temperature: 0.1
augment:
  source_jitter: 0.4
teacher:
  start: 0.33  # earlier pseudo-labels are not worth their cost
  momentum: 0.99
  threshold: 0.93
  per_pixel: true  # doubtful pseudo-labels wear thin objects away
mic:
  enabled: true
  share: 0.5
train:
  steps: 2400
  lr: 5.0e-5
  head_lr_scale: 60
  layer_decay: 0.85
  warmup: 0.05
  clip: 5.0
