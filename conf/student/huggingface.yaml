_target_: distill.models.huggingface
name: ???
head: text_classification
pretrained: true
weights: null
