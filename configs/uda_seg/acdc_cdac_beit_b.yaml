# Cross-domain attention, Cityscapes to ACDC, BEiT-B. Our combination: it has no published figure.
#   python uda_seg/train.py --config acdc_cdac_beit_b --backbone FINETUNED --source CITYSCAPES --target ACDC --out RUN
__include__: _beit_b.yaml
method: cdac
