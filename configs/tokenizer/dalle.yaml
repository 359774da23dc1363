# DALL-E's networks at full size (54M parameters in the encoder), for imagery that OpenAI's tokenizer does not suit.
# The schedule is ours and has not been run in full. No published figure.
#   deepspeed --module beit_adapt tokenizer --config dalle --data SHARDS --out RUN
width: 256
blocks_per_group: 2
vocab_size: 8192
size: 112
train:
  steps: 300000
  batch_size: 512
  lr: 1.0e-4
  clip: 1.0
