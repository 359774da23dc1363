# Figure 6's sweep of the attention weight, in which 1 did best. For another benchmark, change --source and --target.
#   python uda_seg/train.py --config attention_weight_1 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
cdac:
  attention_weight: 1
