# Source only, GTA5 to Cityscapes, MiT-B5. Published: 46.5 mIoU.
#   python uda_seg/train.py --config gta_source_only_mit_b5 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
method: source_only
rare_classes:
  enabled: false
