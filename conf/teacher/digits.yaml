_target_: distill.models.RowRNN
channels: [16, 32]
hidden: [96, 96]
weights: null
# Used while `weights` is null.
pretrain:
  epochs: ${trainer.epochs}
  lr: 0.005
