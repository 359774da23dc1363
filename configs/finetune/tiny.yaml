# 64 and then 96 pixels, for seconds on a CPU. For trying the pipeline, not for results.
#   deepspeed finetune/run.py --config tiny --data IMAGES --backbone PRETRAINED --out RUN
backbone: beit_tiny
size: 64
drop_path: 0.05
augment:
  min_crop_scale: 0.5
  rand_augment: 0
  mixup: 0.2
  cutmix: 0.0
  erasing: 0.0
high_resolution:
  size: 96
  lr: 3.0e-4
train:
  steps: 400  # in 80, so small a model learns nothing from photos
  batch_size: 16
  micro_batch_size: 8
  lr: 2.0e-3
  warmup: 0.1
  layer_decay: 0.85
  clip: 3.0
  log_every: 10
