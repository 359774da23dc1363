# Cross-domain attention, GTA5 to Cityscapes, MiT-B5. Published: 69.6 mIoU.
#   python uda_seg/train.py --config gta_cdac_mit_b5 --source GTA5 --target CITYSCAPES --out RUN
__include__: _streets.yaml
method: cdac
backbone: nvidia/mit-b5
architecture: mit_b5
