_target_: distill.data.arrays
train: ???
validation: 0.05
test: null
classes: null
task: auto
