"""The folder that a run writes."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from distill.errors import ConfigError
from distill.models import save_weights

CHECKPOINT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path, config: str) -> None:
        """Claim `path` by writing the resolved config there. An earlier run is never replaced."""
        self.path = path
        written = ("config.yaml", "metrics.json", "checkpoints", "*.safetensors")
        if taken := [found.name for pattern in written for found in path.glob(pattern)]:
            raise ConfigError(f"{path} already holds {taken[0]}. Choose another output_dir.")
        try:
            (path / "checkpoints").mkdir(parents=True)
        except OSError as error:
            raise ConfigError(f"Cannot write to output_dir={path}: {error.strerror}.") from error
        (path / "config.yaml").write_text(config, encoding="utf-8")

    def save_model(self, name: str, model: nn.Module) -> None:
        save_weights(model, self.path / f"{name}.safetensors")

    def save_checkpoint(self, merged: nn.Module, step: int) -> None:
        metadata = {"distill_checkpoint": str(CHECKPOINT_VERSION), "step": str(step)}
        save_weights(merged, self.path / "checkpoints" / "last.safetensors", metadata)

    def save_recipe(self, text: str) -> None:
        (self.path / "losses.yaml").write_text(text + "\n", encoding="utf-8")

    def save_metrics(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        (self.path / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
