# Cross-domain attention, SYNTHIA to Cityscapes, BEiT-B. Our combination: it has no published figure.
#   python uda_seg/train.py --config synthia_cdac_beit_b --backbone FINETUNED --source SYNTHIA --target CITYSCAPES --out RUN
__include__: _beit_b.yaml
method: cdac
