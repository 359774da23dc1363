# Cross-domain attention, GTA5 to Cityscapes, BEiT-B. Our combination: it has no published figure.
#   python uda_seg/train.py --config gta_cdac_beit_b --backbone FINETUNED --source GTA5 --target CITYSCAPES --out RUN
__include__: _beit_b.yaml
method: cdac
