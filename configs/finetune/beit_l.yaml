# BEiT-L with BEiT's own schedule: 50 epochs at 224, then 10 at 384, with no unknown class.
#   deepspeed finetune/run.py --config beit_l --data SHARDS --val HELD_OUT --backbone PRETRAINED --out RUN
__include__: beit_b.yaml
architecture: beit_l
drop_path: 0.2
high_resolution:
  share: 0.1666666667  # 10 of 60 epochs
train:
  epochs: 60
  micro_batch_size: 16
  lr: 1.0e-3
  layer_decay: 0.75
  warmup: 0.1
