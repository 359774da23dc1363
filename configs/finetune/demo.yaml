# The fine-tuning of `beit-adapt demo`.
__include__: tiny.yaml
drop_path: 0.0
augment:
  rand_augment: 0
  mixup: 0.0
unknown:
  share: 0.125
high_resolution:
  size: 80
train:
  steps: 900  # with fewer, AUROC at dusk swings widely from seed to seed
  micro_batch_size: 16
  lr: 1.0e-3
