# BEiT-L with the VisDA paper's schedule. Our combination: it has no published figure, and exceeds the challenge's
# limit of 100M parameters.
#   deepspeed pretrain/run.py --config beit_l_visda --data SHARDS --out RUN
__include__: beit_b_visda.yaml
backbone: beit_l
train:
  micro_batch_size: 32
