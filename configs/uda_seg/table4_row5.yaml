# Table 4, row 5: the attention loss alone. Published: 68.6 ± 0.2 mIoU.
#   python uda_seg/train.py --config table4_row5 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
cdac:
  t2s: false
  s2t: false
