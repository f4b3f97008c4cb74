# @package _global_
# A ResNet to one with a tenth of its FLOPs.
defaults:
  - fashion_resnet
  - _self_

student: {widths: [12, 20, 44]}
