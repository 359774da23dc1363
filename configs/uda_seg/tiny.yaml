# 64-pixel crops, for seconds on a CPU. For trying the pipeline, not for results.
#   python uda_seg/train.py --config tiny --backbone PRETRAINED --source DIR --target DIR --out RUN
backbone: beit_tiny
crop: 64
source_size: 96
drop_path: 0.05
class_balance: 0.6
head:
  channels: 16
rare_classes:
  temperature: 0.5
teacher:
  momentum: 0.95
  threshold: 0.8
train:
  steps: 60
  batch_size: 4
  micro_batch_size: 2
  lr: 1.0e-3
  head_lr_scale: 20
  warmup: 0.1
  log_every: 10
