# HRDA, Cityscapes to ACDC, MiT-B5. Published: 68.0 mIoU on ACDC's test server.
#   python uda_seg/train.py --config acdc_hrda_mit_b5 --source CITYSCAPES --target ACDC --out RUN
__include__: acdc_daformer_mit_b5.yaml
hrda: true
teacher:
  margins: [0, 0]
