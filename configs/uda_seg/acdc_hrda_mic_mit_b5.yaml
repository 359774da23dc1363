# HRDA + MIC, Cityscapes to ACDC, MiT-B5. Published: 70.4 mIoU on ACDC's test server.
#   python uda_seg/train.py --config acdc_hrda_mic_mit_b5 --source CITYSCAPES --target ACDC --out RUN
__include__: acdc_hrda_mit_b5.yaml
mic:
  enabled: true
  with_source: true
  colour: false
