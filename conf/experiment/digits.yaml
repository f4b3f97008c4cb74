# @package _global_
defaults:
  - override /data: digits
  - override /teacher: digits
  - override /student: digits
  - override /losses: digits
