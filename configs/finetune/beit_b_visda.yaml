# "Pre-Training Transformers for Domain Adaptation": 400 epochs at 224, then 100 at 384, with the unknown class.
# Published: 83.0 top-1; ACC 56.29 and AUROC 69.79 on VisDA-2021's test set.
#   deepspeed finetune/run.py --config beit_b_visda --data SHARDS --val HELD_OUT --backbone PRETRAINED --out RUN
architecture: beit_b
high_resolution:
  size: 384
  share: 0.2
train:
  epochs: 500
  batch_size: 1024
  lr: 4.0e-3
  lr_batch_size: 1024
