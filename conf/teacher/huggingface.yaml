_target_: distill.models.huggingface
name: ???
head: auto
pretrained: true
weights: null
