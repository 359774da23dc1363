# MIC with BEiT's masks, SYNTHIA to Cityscapes, BEiT-B, the light head. Our combination: it has no published figure.
#   python uda_seg/train.py --config synthia_mic_beit_b --source SYNTHIA --target CITYSCAPES --out RUN
__include__: _light_beit_b.yaml
