# Cross-domain attention, Cityscapes to ACDC, MiT-B5. Published: 56.5 mIoU on ACDC's test server.
#   python uda_seg/train.py --config acdc_cdac_mit_b5 --source CITYSCAPES --target ACDC --out RUN
__include__: _streets.yaml
method: cdac
backbone: nvidia/mit-b5
architecture: mit_b5
