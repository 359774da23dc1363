# The oracle for GTA5 to Cityscapes: MiT-B5 trained on the target's own labels. Published: 77.9 mIoU.
#   python uda_seg/train.py --config gta_oracle_mit_b5 --source CITYSCAPES --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
method: source_only
rare_classes:
  enabled: false
