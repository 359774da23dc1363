# After VFM-UDA: Cityscapes to ACDC, DINOv2-B, the light head. Our combination: it has no published figure.
#   python uda_seg/train.py --config acdc_mic_dinov2_b --source CITYSCAPES --target ACDC --out RUN
__include__: _dinov2.yaml
source_size: [1024, 2048]
target_size: 1080
mic:
  with_source: true
  colour: false
