"""What each `command=` does. Importing this imports PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from distill.cli.build import build_trainer
from distill.cli.inputs import require_inputs_kept
from distill.cli.saving import Interpolations, config_text
from distill.cli.schema import RUNS, Config
from distill.errors import ConfigError
from distill.train.files.report import shown
from distill.train.run import Metrics
from distill.train.trainer import Trainer


def _table(metrics: Metrics, wanted: Sequence[str | None]) -> str:
    """A row for each model, and a column for each wanted score that the student has."""
    columns = [name for name in dict.fromkeys(wanted) if name and name in metrics["student"]]
    lines = [f"{'':<10}" + "".join(f"{name:>16}" for name in columns)]
    for model, scores in metrics.items():
        cells = (shown(name, scores[name]) if name in scores else "" for name in columns)
        lines.append(f"{model:<10}" + "".join(f"{cell:>16}" for cell in cells))
    return "\n".join(lines)


def _for_scoring(config: Config) -> Config:
    """The config without what only training needs, so that other data will do, even unlabelled."""
    teacher, trained = config.teacher, Path(config.output_dir, "teacher.safetensors")
    if teacher.get("weights") is None:
        if config.resume is not None and trained.exists():
            teacher = teacher | {"weights": str(trained)}
        elif teacher.get("pretrain") is not None:
            if config.command == "evaluate":
                raise ConfigError("The teacher has not been trained. Give teacher.weights=FILE.")
            teacher = teacher | {"allow_untrained": True}
    trainer = replace(config.trainer, monitor=None, patience=None)
    return replace(config, teacher=teacher, trainer=trainer, losses={}, stages={}, baseline=False)


def _loaded_trainer(config: Config) -> Trainer:
    trainer = build_trainer(_for_scoring(config))
    if config.resume is not None:
        trainer.load(config.checkpoint)
    return trainer


def _inspect(config: Config) -> None:
    teacher = config.teacher | {"allow_untrained": True}
    print(build_trainer(replace(config, teacher=teacher, baseline=False)).inspect(), flush=True)


def _export(config: Config) -> None:
    require_inputs_kept(config)
    path = _loaded_trainer(config).export(config.export.format, config.export.folder)
    print(f"Wrote {path}, and checked it against the student.", flush=True)


def run(config: Config, interpolations: Interpolations) -> float:
    """Do the config's command.

    Returns the student's main score, on the validation data if there is any, for sweepers.
    """
    if config.command in ("inspect", "export"):
        (_inspect if config.command == "inspect" else _export)(config)
        return math.nan
    if config.command in RUNS:
        trainer = build_trainer(config)
        work = trainer.fit if config.command == "train" else trainer.prune
        text = config_text(config, interpolations, str(trainer.path))
        metrics = work(resume=config.resume is not None, config=text)
    else:
        trainer = _loaded_trainer(config)
        metrics = trainer.evaluate()
    if trainer.leads:
        speed = ["flops", "latency_ms"] if config.command == "prune" else []
        columns = [trainer.main_score, "agreement", *config.metrics, "parameters", *speed]
        print("\n" + _table(metrics, columns), flush=True)
        if config.command in RUNS:
            print(f"\nSaved in {trainer.path}", flush=True)
    scores = metrics["student"]
    name = (config.trainer.monitor or "").removeprefix("-") or trainer.main_score or ""
    return scores.get(f"validation_{name}", scores.get(name, math.nan))
