# Table 4, row 3: s2t alone. Published: 68.5 ± 0.2 mIoU.
#   python uda_seg/train.py --config table4_row3 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
cdac:
  t2s: false
  attention_weight: 0
