_target_: distill.models.torchvision
name: ???
pretrained: false
weights: null
