"""Training: the loop, scoring, and the run folder."""
