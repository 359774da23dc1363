# Source only, SYNTHIA to Cityscapes, MiT-B5. Published: 35.2 mIoU over 16 classes.
#   python uda_seg/train.py --config synthia_source_only_mit_b5 --source SYNTHIA --target CITYSCAPES --out RUN
__include__: synthia_cdac_mit_b5.yaml
method: source_only
rare_classes:
  enabled: false
