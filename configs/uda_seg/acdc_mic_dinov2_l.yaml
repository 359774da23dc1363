# After VFM-UDA: Cityscapes to ACDC, DINOv2-L, the light head. Our combination: it has no published figure.
#   python uda_seg/train.py --config acdc_mic_dinov2_l --source CITYSCAPES --target ACDC --out RUN
__include__: acdc_mic_dinov2_b.yaml
backbone: facebook/dinov2-large
architecture: dinov2_l
