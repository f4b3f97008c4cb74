_target_: distill.models.timm
name: ???
pretrained: true
weights: null
