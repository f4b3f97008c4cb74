"""Packages that only some runs need."""

from importlib import import_module
from typing import Any

from distill.errors import MissingPackage

_EXTRAS = {
    "PIL": "vision",
    "torchvision": "vision",
    "timm": "vision",
    "transformers": "text",
    "datasets": "text",
    "peft": "text",
    "pyarrow": "text",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
}


def require(module: str) -> Any:
    """Import an optional module, or raise an error that says how to install it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        name = "pillow" if package == "PIL" else package
        raise MissingPackage(
            f"This needs the package {name}. Run `pip install {name}`, or install distill with "
            f"its extra [{_EXTRAS[package]}]."
        ) from None
