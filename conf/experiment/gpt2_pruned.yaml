# @package _global_
# GPT-2 is adapted to a text, pruned to 6 layers and distilled. Give data.train and data.test.
defaults:
  - override /data: packed_text
  - override /teacher: huggingface
  - override /student: pruned
  - override /losses: auto

teacher: {name: openai-community/gpt2, head: language_model, pretrain: {epochs: 1, lr: 0.0001}}
student: {layers: 0.5, batches: 2}
data: {length: 128}
trainer: {epochs: 1, batch_size: 4}
optimizer: {lr: 0.0003}
