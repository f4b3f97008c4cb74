# @package _global_
# Sensitivity analysis, pruning to half the FLOPs, and distillation.
defaults:
  - override /data: fashion_mnist
  - override /student: pruned
  - override /losses: auto

teacher:
  _target_: distill.models.HRNet
  widths: [16, 32, 64]
  in_channels: 1
  stride: 2
  weights: null
  pretrain: {epochs: 24, lr: 0.005}
student: {flops: 0.5, sensitivity: true}
data: {train: 10000}
trainer: {epochs: 4}
optimizer: {lr: 0.003}
