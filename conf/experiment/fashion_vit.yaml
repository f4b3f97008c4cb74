# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /teacher: fashion_resnet
  - override /losses: auto

data: {train: 10000}
student: {_target_: distill.models.ViT, width: 32, depth: 3, heads: 2, side: 28, in_channels: 1}
trainer: {epochs: 12}
optimizer: {lr: 0.01}
