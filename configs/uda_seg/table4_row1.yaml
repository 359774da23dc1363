# Table 4, row 1: no cross-domain term, which is DAFormer. Published: 68.3 ± 0.7 mIoU.
#   python uda_seg/train.py --config table4_row1 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
cdac:
  t2s: false
  s2t: false
  attention_weight: 0
