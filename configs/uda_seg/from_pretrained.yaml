# BEiT's own segmentation rates for a backbone that comes straight from pretraining. Goes after a *_beit_b recipe.
#   python uda_seg/train.py --config gta_cdac_beit_b --config from_pretrained --backbone PRETRAINED ...
train:
  lr: 7.0e-4
  head_lr_scale: 1
  layer_decay: 0.65
