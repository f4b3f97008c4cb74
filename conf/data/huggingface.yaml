_target_: distill.data.huggingface_dataset
name: ???
input: text
label: label
train: train
validation: 0.05
test: null
task: auto
