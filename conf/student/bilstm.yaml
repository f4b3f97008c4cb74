_target_: distill.models.BiLSTM
vocabulary: 30522
embedding: 64
hidden: 128
classes: 2
weights: null
