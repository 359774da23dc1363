# The tokenizer of `beit-adapt demo`.
__include__: tiny.yaml
min_crop_scale: 0.15
train:
  steps: 120
  batch_size: 16
  micro_batch_size: 16
