_target_: distill.models.timm
name: ???
pretrained: false
weights: null
