_target_: distill.models.RowRNN
channels: [4]
hidden: [40]
weights: null
