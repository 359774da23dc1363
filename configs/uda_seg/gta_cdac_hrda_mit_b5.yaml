# CDAC + HRDA, GTA5 to Cityscapes, MiT-B5. Published: 75.3 mIoU.
#   python uda_seg/train.py --config gta_cdac_hrda_mit_b5 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_hrda_mit_b5.yaml
method: cdac
