# A BEiT that is only pretrained, because fine-tuning drops the mask token.
__include__: [_beit_b.yaml, from_pretrained.yaml]
method: daformer
backbone: microsoft/beit-base-patch16-224-pt22k
head:
  decoder: light
mic:
  enabled: true
  masking: blocks
feature_distance:
  classes: []
