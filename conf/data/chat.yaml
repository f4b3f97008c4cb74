_target_: distill.data.chat
train: ???
tokenizer: ${teacher.name}
validation: 0.05
test: null
length: 1024
encoding: utf-8
quoted: null
