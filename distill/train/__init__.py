"""Training: `Trainer`, and the loop, scores, checkpoints, report and exports behind it."""
