# Table 4, row 6: everything, with gradients through the swapped queries. Published: 69.1 ± 0.8 mIoU.
#   python uda_seg/train.py --config table4_row6 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
cdac:
  stop_query_gradient: false
