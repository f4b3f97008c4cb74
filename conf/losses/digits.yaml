# The loss on every step's state does most of the work. docs/results.md has the comparison.
labels:
  loss: {_target_: distill.losses.CrossEntropy}
  student: output
  target: labels
  weight: 1.0
logits:
  loss: {_target_: distill.losses.KD, temperature: 2.0}
  student: output
  teacher: output
  weight: 0.1
first_state:
  loss: {_target_: distill.losses.MSE}
  student: cells.0[0]
  teacher: cells.0[0]
  weight: 4.0
state:
  loss: {_target_: distill.losses.MSE}
  student: cells.1[0]
  teacher: cells.1[0]
  weight: 4.0
