# Decoupled knowledge distillation, with its paper's weights and warm-up (20 of 240 epochs).
logits:
  loss: {_target_: distill.losses.DKD}
  student: output
  teacher: output
  target: labels
  weight: {_target_: distill.schedules.Warmup, steps: 0.083}
labels:
  loss: {_target_: distill.losses.CrossEntropy}
  student: output
  target: labels
