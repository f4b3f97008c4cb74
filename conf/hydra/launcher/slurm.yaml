# distill --multirun hydra/launcher=slurm trainer.devices=4 hydra.launcher.partition=NAME
# Each job takes one node, and starts a rank for each of its GPUs.
defaults:
  - submitit_slurm

nodes: 1
tasks_per_node: 1
gpus_per_node: ${trainer.devices}
cpus_per_task: 16
mem_gb: 64
timeout_min: 720
# A job that runs out of time goes on in a new one, this many times at most.
max_num_timeout: 10
