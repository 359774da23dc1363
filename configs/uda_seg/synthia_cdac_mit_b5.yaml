# Cross-domain attention, SYNTHIA to Cityscapes, MiT-B5. Published: 61.5 mIoU over 16 classes.
#   python uda_seg/train.py --config synthia_cdac_mit_b5 --source SYNTHIA --target CITYSCAPES --out RUN
__include__: _streets.yaml
method: cdac
backbone: nvidia/mit-b5
architecture: mit_b5
