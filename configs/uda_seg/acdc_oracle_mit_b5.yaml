# The oracle for Cityscapes to ACDC: MiT-B5 trained on the target's own labels. The paper gives no figure.
#   python uda_seg/train.py --config acdc_oracle_mit_b5 --source ACDC --target ACDC --out RUN
__include__: acdc_cdac_mit_b5.yaml
method: source_only
rare_classes:
  enabled: false
