# The pretraining of `beit-adapt demo`.
__include__: tiny.yaml
drop_path: 0.0
jitter: 0.1
min_crop_scale: 0.6
train:
  steps: 150
  micro_batch_size: 16
