# MIC with BEiT's masks, GTA5 to Cityscapes, BEiT-B, the light head. Our combination: it has no published figure.
#   python uda_seg/train.py --config gta_mic_beit_b --source GTA5 --target CITYSCAPES --out RUN
__include__: _light_beit_b.yaml
