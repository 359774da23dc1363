# HRDA + MIC, SYNTHIA to Cityscapes, MiT-B5. Published: 67.3 mIoU over 16 classes.
#   python uda_seg/train.py --config synthia_hrda_mic_mit_b5 --source SYNTHIA --target CITYSCAPES --out RUN
__include__: synthia_hrda_mit_b5.yaml
mic:
  enabled: true
