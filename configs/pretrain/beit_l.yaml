# BEiT-L with BEiT's own schedule: 800 epochs at batch 2,048.
#   deepspeed pretrain/run.py --config beit_l --data SHARDS --out RUN
__include__: beit_b.yaml
backbone: beit_l
train:
  micro_batch_size: 32
