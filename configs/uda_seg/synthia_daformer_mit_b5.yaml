# DAFormer, SYNTHIA to Cityscapes, MiT-B5. Published: 60.9 mIoU over 16 classes.
#   python uda_seg/train.py --config synthia_daformer_mit_b5 --source SYNTHIA --target CITYSCAPES --out RUN
__include__: synthia_cdac_mit_b5.yaml
method: daformer
