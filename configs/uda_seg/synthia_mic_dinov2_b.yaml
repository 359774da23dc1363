# After VFM-UDA: SYNTHIA to Cityscapes, DINOv2-B, the light head. Our combination: it has no published figure.
#   python uda_seg/train.py --config synthia_mic_dinov2_b --source SYNTHIA --target CITYSCAPES --out RUN
__include__: [_dinov2.yaml, _full_size_cityscapes.yaml]
source_size: [1520, 2560]
target_size: 1024
