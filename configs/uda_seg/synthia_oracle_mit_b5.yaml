# The oracle for SYNTHIA to Cityscapes: MiT-B5 trained on the target's own labels. Published: 78.0 mIoU over 16 classes.
# That is `miou_16` in the results: this source has all 19 classes, so `miou` covers them too.
#   python uda_seg/train.py --config synthia_oracle_mit_b5 --source CITYSCAPES --target CITYSCAPES --out RUN
__include__: synthia_cdac_mit_b5.yaml
method: source_only
rare_classes:
  enabled: false
