# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /losses: auto

data: {train: 10000}
teacher:
  _target_: distill.models.RowRNN
  channels: []
  hidden: [192, 192]
  columns: 28
  weights: null
  pretrain: {epochs: 24, lr: 0.004}
student: {_target_: distill.models.RowRNN, channels: [], hidden: [48, 48], columns: 28}
trainer: {epochs: 12}
optimizer: {lr: 0.005}
