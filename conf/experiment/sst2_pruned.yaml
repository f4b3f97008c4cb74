# @package _global_
# The SST-2 DistilBERT, pruned to half its layers. Give data.train and data.test.
defaults:
  - override /data: table
  - override /teacher: sst2
  - override /student: pruned
  - override /losses: auto

student: {layers: 0.5}
trainer: {epochs: 1, batch_size: 32}
optimizer: {lr: 0.00005}
