# @package _global_
# The SST-2 DistilBERT to a BiLSTM of a twentieth of its size. Give data.train and data.test.
defaults:
  - override /data: table
  - override /teacher: sst2
  - override /student: bilstm
  - override /losses: auto

data: {augment: {copies: 4}}
student: {embedding: 96}
trainer: {epochs: 3}
optimizer: {lr: 0.005}
