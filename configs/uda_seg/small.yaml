backbone: facebook/dinov2-small
crop: 224
source_size: 540
drop_path: 0.0
class_balance: 0.6
head: {decoder: light, channels: 64}
rare_classes: {temperature: 0.1}
augment: {source_jitter: 0.4}
teacher: {momentum: 0.99, threshold: 0.7}
train:
  steps: 250
  lr: 3.0e-5
  head_lr_scale: 60
  layer_decay: 0.85
  warmup: 0.05
  clip: 5.0
