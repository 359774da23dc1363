# A four-block BEiT on 64-pixel views, for seconds on a CPU. For trying the pipeline, not for results.
#   deepspeed pretrain/run.py --config tiny --data SHARDS --tokenizer TOKENIZER --out RUN
backbone: beit_tiny
size: 64
drop_path: 0.05
mask:
  min_block: 4
train:
  steps: 60
  batch_size: 16
  micro_batch_size: 8
  lr: 2.0e-3
  warmup: 0.1
  log_every: 10
