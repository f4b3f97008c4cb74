defaults:
  - schema
  - _self_
  - trainer: default
  - optimizer: adamw
  - scheduler: null
  - data: null
  - teacher: null
  - student: null
  - losses: null
  - experiment: digits
  - override hydra/job_logging: none
  - override hydra/hydra_logging: default

output_dir: runs/${now:%Y-%m-%d_%H-%M-%S.%f}

hydra:
  job: {name: distill, chdir: false}
  output_subdir: null
  callbacks:
    secrets: {_target_: distill.cli.secrets.HideSecrets}
  # Hydra's own lines, without every library's.
  hydra_logging:
    root: {level: WARNING}
    loggers: {hydra: {level: INFO}}
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
  help:
    app_name: distill
    header: "distill: train a small student model from a large teacher.\n"
