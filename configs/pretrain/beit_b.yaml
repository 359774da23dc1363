# BEiT-B with BEiT's own schedule: 800 epochs at batch 2,048. Published: 83.2 top-1 after finetune's beit_b.
#   deepspeed pretrain/run.py --config beit_b --data SHARDS --out RUN
backbone: beit_b
train:
  steps: null
  epochs: 800
  batch_size: 2048
  lr: 1.5e-3
  lr_batch_size: 2048
  warmup: 0.0125  # 10 epochs
