"""Keep `command=export` from replacing a file that the config reads."""

import os
from dataclasses import asdict
from pathlib import Path

from distill.cli.leaves import dotted, leaves
from distill.cli.schema import Config
from distill.errors import ExportError
from distill.train.files.export import FORMATS

_SECTIONS = ("student", "teacher", "data", "checkpoint")
_BESIDE_THE_MODEL = ("tokenizer", "student.json", "student.onnx.data")


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _inputs(config: Config) -> dict[str, Path]:
    """The files and folders that the config names, by key."""
    return {
        dotted(path): _real(value)
        for path, value in leaves(asdict(config)).items()
        if path[0] in _SECTIONS
        and isinstance(value, str)
        and os.path.exists(os.path.expanduser(value))
    }


def require_inputs_kept(config: Config) -> None:
    """Refuse such an export. The trainer refuses one that would replace a run's files."""
    if config.export.format not in FORMATS:
        return  # the trainer names the formats
    folder = _real(config.export.folder or Path(config.output_dir, "export"))
    model_file = FORMATS[config.export.format]
    replaced = [
        _real(folder / x) for x in (model_file, *_BESIDE_THE_MODEL) if (folder / x).exists()
    ]
    for key, source in _inputs(config).items():
        for target in replaced:
            # A folder is replaced whole. And a model's folder may hold weights under any name.
            in_model_folder = not key.startswith("data.") and source == folder
            if source.is_relative_to(target) or (in_model_folder and target.name == model_file):
                raise ExportError(
                    f"The export would replace {target}, which {key} reads. Give another "
                    "export.folder=FOLDER."
                )
