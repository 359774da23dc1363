# CDAC + HRDA, SYNTHIA to Cityscapes, MiT-B5. Published: 68.7 mIoU over 16 classes.
#   python uda_seg/train.py --config synthia_cdac_hrda_mit_b5 --source SYNTHIA --target CITYSCAPES --out RUN
__include__: synthia_hrda_mit_b5.yaml
method: cdac
