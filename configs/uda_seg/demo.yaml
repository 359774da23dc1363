# The adaptation of `beit-adapt demo`, and with --method source_only its baseline.
__include__: tiny.yaml
source_size: 64
drop_path: 0.0
train:
  steps: 200
  micro_batch_size: 4
