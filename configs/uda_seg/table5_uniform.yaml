# Table 5: DAFormer with uniform attention. Published: 66.9 mIoU from GTA5, 59.1 from SYNTHIA (change --source).
#   python uda_seg/train.py --config table5_uniform --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_daformer_mit_b5.yaml
perturbation: uniform
