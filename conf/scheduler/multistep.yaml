# @package _global_
scheduler:
  _target_: torch.optim.lr_scheduler.MultiStepLR
  milestones: ???
  gamma: 0.1
trainer: {schedule_every: epoch}
