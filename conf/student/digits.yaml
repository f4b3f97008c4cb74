_target_: distill.models.RowRNN
channels: [4, 8]
hidden: [16, 16]
weights: null
