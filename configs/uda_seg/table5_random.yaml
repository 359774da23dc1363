# Table 5: DAFormer with random attention. Published: 67.3 mIoU from GTA5, 60.4 from SYNTHIA (change --source).
#   python uda_seg/train.py --config table5_random --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_daformer_mit_b5.yaml
perturbation: random
