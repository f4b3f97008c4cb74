_target_: torch.optim.AdamW
lr: 0.03
weight_decay: 0.01
fused: true
