logits:
  loss: {_target_: distill.losses.KD, temperature: 2.0}
  student: output
  teacher: output
  weight: 0.9
state:
  loss: {_target_: distill.losses.MSE}
  student: cells.0[0]
  teacher: cells.1[0]
  weight: 10.0
labels:
  loss: {_target_: distill.losses.CrossEntropy}
  student: output
  target: labels
  weight: 0.1
