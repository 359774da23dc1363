# Table 4, row 2: t2s alone. Published: 68.1 ± 0.8 mIoU.
#   python uda_seg/train.py --config table4_row2 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
cdac:
  s2t: false
  attention_weight: 0
