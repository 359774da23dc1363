# HRDA + MIC, GTA5 to Cityscapes, MiT-B5. Published: 75.9 mIoU.
#   python uda_seg/train.py --config gta_hrda_mic_mit_b5 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_hrda_mit_b5.yaml
mic:
  enabled: true
