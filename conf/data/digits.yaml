_target_: distill.data.digits
warp: 0.15
