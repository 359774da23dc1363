# HRDA, SYNTHIA to Cityscapes, MiT-B5. Published: 65.8 mIoU over 16 classes.
#   python uda_seg/train.py --config synthia_hrda_mit_b5 --source SYNTHIA --target CITYSCAPES --out RUN
__include__: [synthia_daformer_mit_b5.yaml, _full_size_cityscapes.yaml]
hrda: true
