# The fine-tuning of `beit-adapt demo`.
__include__: tiny.yaml
drop_path: 0.0
augment:
  rand_augment: 0
  mixup: 0.8  # makes the model unsure of what it has never seen
unknown:
  share: 0.125
high_resolution:
  size: 80
train:
  steps: 600
  micro_batch_size: 16
