# The bridge's first half: a pretrained BEiT-B goes on with masked-image modelling on the source and target images.
# uda_seg's `bridge` then adapts from it. Our combination: it has no published figure, and has not been run in full.
#   deepspeed pretrain/run.py --config bridge --data BOTH --out BRIDGED     (BOTH links to the two image folders)
backbone: microsoft/beit-base-patch16-224-pt22k
min_crop_scale: 0.02  # street scenes are large, and their objects small
train:
  steps: 10000
  batch_size: 256
  micro_batch_size: 32
  lr: 1.5e-4
  lr_batch_size: 256
  warmup: 0.1
