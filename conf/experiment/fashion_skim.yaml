# @package _global_
# Two recurrent models whose loops run for as many steps as their input needs.
defaults:
  - override /data: fashion_mnist
  - override /losses: auto

data: {train: 10000}
teacher:
  _target_: distill.models.SkimRNN
  hidden: [160, 160]
  weights: null
  pretrain: {epochs: 24, lr: 0.004}
student: {_target_: distill.models.SkimRNN, hidden: [32, 32]}
trainer: {epochs: 12}
optimizer: {lr: 0.01}
