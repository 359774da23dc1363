# After VFM-UDA: GTA5 to Cityscapes, DINOv2-B, the light head. Published: 77.1 mIoU.
#   python uda_seg/train.py --config gta_mic_dinov2_b --source GTA5 --target CITYSCAPES --out RUN
__include__: [_dinov2.yaml, _full_size_cityscapes.yaml]
source_size: [1440, 2560]
target_size: 1024
