# Enough to see that a config works.
epochs: 1
max_steps: 10
