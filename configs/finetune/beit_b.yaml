# BEiT's own schedule: 100 epochs at 224, then 10 at 384, with no unknown class. Published: 83.2, then 84.6 top-1.
# The rate at 384 is that of BEiT's ImageNet-22k recipe, since the one for this model is not published.
#   deepspeed finetune/run.py --config beit_b --data SHARDS --val HELD_OUT --backbone PRETRAINED --out RUN
__include__: beit_b_visda.yaml
unknown:
  share: 0
high_resolution:
  share: 0.0909090909  # 10 of 110 epochs
train:
  epochs: 110
  warmup: 0.2  # 20 epochs
