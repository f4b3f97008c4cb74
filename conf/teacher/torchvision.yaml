_target_: distill.models.torchvision
name: ???
pretrained: true
weights: null
