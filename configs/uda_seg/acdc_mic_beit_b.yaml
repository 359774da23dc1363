# MIC with BEiT's masks, Cityscapes to ACDC, BEiT-B, the light head. Our combination: it has no published figure.
#   python uda_seg/train.py --config acdc_mic_beit_b --source CITYSCAPES --target ACDC --out RUN
__include__: _light_beit_b.yaml
mic:
  with_source: true
  colour: false
