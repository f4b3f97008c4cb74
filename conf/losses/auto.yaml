# The default recipe, on pairs of layers that are matched by themselves.
auto:
  target: labels # null trains without labels
  mask: null
  task: auto
  batches: 0
