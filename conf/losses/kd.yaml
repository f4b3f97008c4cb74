# Plain knowledge distillation. It suits any two classifiers.
logits:
  loss: {_target_: distill.losses.KD, temperature: 4.0}
  student: output
  teacher: output
  weight: 0.9
labels:
  loss: {_target_: distill.losses.CrossEntropy}
  student: output
  target: labels
  weight: 0.1
