_target_: distill.models.huggingface
name: ???
head: auto
pretrained: true
weights: null
# The arguments of peft's LoraConfig, such as {r: 8}.
lora: null
