"""What each `command=` does. Importing this imports PyTorch."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from distill.cli.build import build_trainer
from distill.cli.inputs import require_inputs_kept
from distill.cli.saving import Interpolations, config_text
from distill.cli.schema import RUNS, Config
from distill.errors import ConfigError
from distill.train.files.report import shown


def _table(metrics: Mapping[str, Mapping[str, float]], with_speed: bool) -> str:
    student, speed = metrics["student"], ["flops", "latency_ms"] * with_speed
    columns = [
        x
        for x in dict.fromkeys([next(iter(student)), "agreement", "parameters", *speed])
        if x and x in student
    ]
    lines = [f"{'':<10}" + "".join(f"{name:>16}" for name in columns)]
    for model, scores in metrics.items():
        cells = (shown(name, scores[name]) if name in scores else "" for name in columns)
        lines.append(f"{model:<10}" + "".join(f"{cell:>16}" for cell in cells))
    return "\n".join(lines)


def _for_scoring(config: Config) -> Config:
    """Without all that only training needs, so that other data will do, even unlabelled."""
    teacher, trained = config.teacher, Path(config.output_dir, "teacher.safetensors")
    if config.resume is not None and trained.exists():
        teacher = teacher | {"weights": str(trained)}
    elif teacher.get("pretrain") is not None and teacher.get("weights") is None:
        if config.command == "evaluate":
            raise ConfigError("The teacher has not been trained. Give teacher.weights=FILE.")
        teacher = teacher | {"allow_untrained": True}
    trainer = replace(config.trainer, monitor=None, patience=None)
    return replace(config, teacher=teacher, trainer=trainer, losses={}, stages={}, baseline=False)


def run(config: Config, interpolations: Interpolations) -> float:
    """Returns the student's main score, on the validation data if there is any, for sweepers."""
    if config.command == "inspect":
        teacher = config.teacher | {"allow_untrained": True}
        print(build_trainer(replace(config, teacher=teacher, baseline=False)).inspect(), flush=True)
        return math.nan
    is_run = config.command in RUNS
    config = config if is_run else _for_scoring(config)
    if config.command == "export":
        require_inputs_kept(config)
    trainer = build_trainer(config)
    if is_run:
        metrics = (trainer.fit if config.command == "train" else trainer.prune)(
            config.resume is not None, config_text(config, interpolations, str(trainer.path))
        )
    else:
        if config.resume is not None:
            trainer.load(config.checkpoint)
        if config.command == "export":
            path = trainer.export(config.export.format, config.export.folder)
            print(f"Wrote {path}, and checked it against the student.", flush=True)
            return math.nan
        metrics = trainer.evaluate()
    if trainer.leads:
        print("\n" + _table(metrics, config.command == "prune"), flush=True)
        if is_run:
            print(f"\nSaved in {trainer.path}", flush=True)
    scores = metrics["student"]
    name = (config.trainer.monitor or "").removeprefix("-") or trainer.main_score or ""
    return scores.get(f"validation_{name}", scores.get(name, math.nan))
