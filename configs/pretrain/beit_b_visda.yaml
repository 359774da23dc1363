# BEiT-B as in "Pre-Training Transformers for Domain Adaptation": 500k steps at batch 1,024, which is 400 epochs.
# Published: about 12 days on V100s; 83.0 top-1 after finetune's beit_b_visda.
#   deepspeed pretrain/run.py --config beit_b_visda --data SHARDS --out RUN
backbone: beit_b
train:
  steps: 500000
  batch_size: 1024
  lr: 1.5e-3
  lr_batch_size: 1024
