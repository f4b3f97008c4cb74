_target_: distill.models.BiLSTM
vocabulary: auto
embedding: 64
hidden: 128
classes: auto
weights: null
