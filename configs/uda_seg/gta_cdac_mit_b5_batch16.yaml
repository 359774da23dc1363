# For up to 8 GPUs on one or several nodes. Ours: it has no published figure, and has not been run in full.
# Eight times the batch for a quarter of the steps, with the rate scaled by the batch's square root.
#   deepspeed --hostfile HOSTS uda_seg/train.py --config gta_cdac_mit_b5_batch16 --source GTA5 --target CITYSCAPES --out RUN
__include__: gta_cdac_mit_b5.yaml
teacher:
  momentum: 0.996  # the same share of the run as 0.999 of 40,000 steps
train:
  steps: 10000
  batch_size: 16
  micro_batch_size: 2
  lr: 1.7e-4
  warmup: 0.075
  eval_every: 1000
