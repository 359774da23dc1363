# After VFM-UDA: SYNTHIA to Cityscapes, DINOv2-L, the light head. Our combination: it has no published figure.
#   python uda_seg/train.py --config synthia_mic_dinov2_l --source SYNTHIA --target CITYSCAPES --out RUN
__include__: synthia_mic_dinov2_b.yaml
backbone: facebook/dinov2-large
architecture: dinov2_l
