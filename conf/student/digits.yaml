_target_: distill.models.RowRNN
channels: [4]
hidden: [16]
weights: null
