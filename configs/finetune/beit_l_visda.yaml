# BEiT-L with the VisDA paper's schedule and unknown class. Our combination: it has no published figure.
#   deepspeed finetune/run.py --config beit_l_visda --data SHARDS --val HELD_OUT --backbone PRETRAINED --out RUN
__include__: beit_b_visda.yaml
architecture: beit_l
drop_path: 0.2
train:
  micro_batch_size: 16
  lr: 1.0e-3
  layer_decay: 0.75
