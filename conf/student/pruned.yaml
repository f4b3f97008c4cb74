# The teacher, pruned. With no amount given, the ratio is 0.35.
_target_: distill.Pruning
ratio: null
flops: null
parameters: null
layers: null
sensitivity: false
importance: taylor
batches: 8
multiple: null
recalibrate: true
scratch: false
plan: null
weights: null
