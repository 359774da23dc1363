# HRDA, GTA5 to Cityscapes, MiT-B5. Published: 73.8 mIoU.
#   python uda_seg/train.py --config gta_hrda_mit_b5 --source GTA5 --target CITYSCAPES --out RUN
__include__: [gta_daformer_mit_b5.yaml, _full_size_cityscapes.yaml]
hrda: true
