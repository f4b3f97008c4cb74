"""What a run writes: its folder, checkpoints, logs, report and exports."""
