# DAFormer, GTA5 to Cityscapes, MiT-B5. Published: 68.3 mIoU.
#   python uda_seg/train.py --config gta_daformer_mit_b5 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
method: daformer
