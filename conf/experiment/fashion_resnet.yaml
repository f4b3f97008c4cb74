# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /teacher: fashion_resnet
  - override /losses: auto

data: {train: 10000}
student: {_target_: distill.models.ResNet, depth: 8, in_channels: 1, stride: 2}
trainer: {epochs: 12}
optimizer: {lr: 0.01}
