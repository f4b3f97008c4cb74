# @package _global_
# A ResNet to one with a tenth of its FLOPs.
defaults:
  - fashion_resnet
  - _self_

student: {widths: [8, 20, 48]}
