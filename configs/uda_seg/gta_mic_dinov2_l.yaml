# After VFM-UDA: GTA5 to Cityscapes, DINOv2-L, the light head. Published: 78.4 mIoU.
#   python uda_seg/train.py --config gta_mic_dinov2_l --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_mic_dinov2_b.yaml
backbone: facebook/dinov2-large
architecture: dinov2_l
