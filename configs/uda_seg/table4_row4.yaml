# Table 4, row 4: t2s and s2t. Published: 69.1 ± 0.6 mIoU.
#   python uda_seg/train.py --config table4_row4 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
cdac:
  attention_weight: 0
