# The smallest networks that dall_e allows, for seconds on a CPU. For trying the pipeline, not for results.
#   beit-adapt tokenizer --config tiny --data SHARDS --out RUN
width: 64
blocks_per_group: 1
vocab_size: 512
size: 32
train:
  steps: 60
  batch_size: 16
  micro_batch_size: 8
  lr: 1.0e-3
  warmup: 0.1
  clip: 1.0
  log_every: 10
