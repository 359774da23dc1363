# Table 4, row 7: everything. Published: 69.6 ± 0.5 mIoU.
#   python uda_seg/train.py --config table4_row7 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
