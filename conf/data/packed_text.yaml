_target_: distill.data.packed_text
train: ???
tokenizer: ${teacher.name}
validation: 0.05
test: null
length: 256
encoding: utf-8
