# A linear head on a frozen backbone. The schedule is ours: it has no published figure.
#   deepspeed finetune/run.py --config linear_probe --data SHARDS --val HELD_OUT --backbone PRETRAINED --out RUN
drop_path: 0.0
augment:
  rand_augment: 0
  mixup: 0
  cutmix: 0
  smoothing: 0
  erasing: 0
unknown:
  share: 0
high_resolution:
  size: null
train:
  epochs: 50
  batch_size: 1024
  micro_batch_size: 128
  lr: 4.0e-3
  lr_batch_size: 1024
  layer_decay: 0  # freezes the backbone
  weight_decay: 1.0e-4
