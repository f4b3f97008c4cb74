# @package _global_
# mdistiller's recipe, for the teacher and then the student. See docs/results.md.
defaults:
  - override /data: torchvision
  - override /optimizer: sgd
  - override /scheduler: multistep
  - override /losses: dkd

data:
  name: CIFAR100
  root: data
  download: true
  validation: 0
  augment: {shift: 4, flip: true}
teacher:
  _target_: distill.models.cifar
  name: resnet32x4
  weights: null
  pretrain: {epochs: 240}
  preprocess: {mean: [0.5071, 0.4867, 0.4408], std: [0.2675, 0.2565, 0.2761]}
student: {_target_: distill.models.cifar, name: resnet8x4}
scheduler: {milestones: [150, 180, 210]}
trainer: {epochs: 240, batch_size: 64, clip: null, precision: fp32, workers: 2}
