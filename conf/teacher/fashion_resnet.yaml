_target_: distill.models.ResNet
depth: 14
widths: [24, 48, 96]
in_channels: 1
stride: 2
weights: null
pretrain: {epochs: 24, lr: 0.005}
