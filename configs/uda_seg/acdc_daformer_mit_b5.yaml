# DAFormer, Cityscapes to ACDC, MiT-B5. Published: 55.4 mIoU on ACDC's test server.
#   python uda_seg/train.py --config acdc_daformer_mit_b5 --source CITYSCAPES --target ACDC --out RUN
__include__: acdc_cdac_mit_b5.yaml
method: daformer
