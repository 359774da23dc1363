# Source only, Cityscapes to ACDC, MiT-B5. The paper gives no figure.
#   python uda_seg/train.py --config acdc_source_only_mit_b5 --source CITYSCAPES --target ACDC --out RUN
__include__: acdc_cdac_mit_b5.yaml
method: source_only
rare_classes:
  enabled: false
