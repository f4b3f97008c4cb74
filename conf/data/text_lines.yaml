_target_: distill.data.text_lines
train: ???
validation: 0.05
test: null
task: language_model
encoding: utf-8
