"""Write the plain student for use elsewhere, and check what was written against it."""

import copy
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distill.batch import Batch, first_rows, main_output, padding_mask
from distill.errors import DistillError, ExportError, MissingPackage
from distill.files import follow_umask, write_text
from distill.graph import rnns_exportable_at_any_length
from distill.models.weights import load_weights, save_weights
from distill.optional import require
from distill.routing import Signature
from distill.tasks import BaseTask
from distill.train.files.folder import holds_a_run

# Each format's file in the folder of exports.
FORMATS = {
    "safetensors": "student.safetensors",
    "huggingface": "student",
    "torch": "student.pt2",
    "onnx": "student.onnx",
}
_ABOUT, _TOKENIZER = "student.json", "tokenizer"
# Runs what was written on a batch.
Exported = Callable[[Batch], Tensor]


class _Flat(nn.Module):
    """The student with tensors by position, and its logits alone as output."""

    def __init__(self, student: nn.Module, task: BaseTask, example: Batch) -> None:
        super().__init__()
        self.student, self._task = student, task
        args, keywords = task.inputs(student, example)
        declared = Signature.of(student).positional
        by_position = [
            declared[i] if i < len(declared) else f"input{i or ''}" for i in range(len(args))
        ]
        self._constants = {key: x for key, x in keywords.items() if isinstance(x, bool)}
        # The names of its inputs, and how many of them the student takes by position.
        self.names = [*by_position, *(key for key in keywords if key not in self._constants)]
        self._positional = len(args)

    def inputs(self, batch: Batch) -> tuple[Tensor, ...]:
        args, keywords = self._task.inputs(self.student, batch)
        return *args, *(keywords[name] for name in self.names[self._positional :])

    def forward(self, *inputs: Tensor) -> Tensor:
        keywords = dict(list(zip(self.names, inputs, strict=True))[self._positional :])
        return main_output(self.student(*inputs[: self._positional], **keywords, **self._constants))


def _safetensors(flat: _Flat, path: Path, *_: Any) -> Exported:
    save_weights(flat.student, path)
    again = copy.deepcopy(flat)
    for parameter in again.parameters():
        parameter.zero_()
    load_weights(again.student, path)
    return lambda batch: again(*flat.inputs(batch))


def _huggingface(flat: _Flat, path: Path, *_: Any) -> Exported:
    student: Any = flat.student
    if not hasattr(student, "save_pretrained"):
        raise ExportError(f"{type(student).__name__} is no Hugging Face model. Use safetensors.")
    if hasattr(student, "merge_and_unload"):  # LoRA's updates go into the weights
        student = copy.deepcopy(student).merge_and_unload()
    student.save_pretrained(path)
    again = copy.copy(flat)
    again._modules = {"student": type(student).from_pretrained(path).eval()}
    return lambda batch: again(*flat.inputs(batch))


def _torch(flat: _Flat, path: Path, example: Batch, free: Sequence[int]) -> Exported:
    inputs = flat.inputs(example)
    shapes = tuple({axis: torch.export.Dim.AUTO for axis in free if axis < x.ndim} for x in inputs)
    with rnns_exportable_at_any_length():
        torch.export.save(torch.export.export(flat, inputs, dynamic_shapes=(shapes,)), path)
    again = torch.export.load(path).module()
    return lambda batch: again(*flat.inputs(batch))


def _onnx(flat: _Flat, path: Path, example: Batch, free: Sequence[int]) -> Exported:
    runtime, _ = require("onnxruntime"), require("onnx")
    inputs, names = flat.inputs(example), flat.names
    titles = [{axis: ("batch", "length")[axis] for axis in free if axis < x.ndim} for x in inputs]
    common: dict[str, Any] = {"input_names": names, "output_names": ["output"]}
    if any(isinstance(module, nn.RNNBase) for module in flat.modules()):
        # Only the tracing exporter writes an RNN as one op for any length.
        axes = dict(zip(names, titles, strict=True))
        torch.onnx.export(
            flat, inputs, path, dynamo=False, dynamic_axes=axes | {"output": {0: "batch"}}, **common
        )
    else:
        require("onnxscript")
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in titles)
        small = sum(x.nbytes for x in flat.state_dict().values()) < 2**30
        torch.onnx.export(
            flat,
            inputs,
            path,
            dynamic_shapes=(shapes,),
            external_data=not small,
            verbose=False,
            **common,
        )
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(batch: Batch) -> Tensor:
        by_name = dict(zip(names, flat.inputs(batch), strict=True))
        feed = {node.name: by_name[node.name].numpy() for node in session.get_inputs()}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


_WRITERS = {
    "safetensors": _safetensors,
    "huggingface": _huggingface,
    "torch": _torch,
    "onnx": _onnx,
}


def _check(run: Exported, flat: _Flat, batches: Sequence[Batch]) -> None:
    for batch in batches:
        expected, got = flat(*flat.inputs(batch)), run(batch)
        scale = float(expected.nan_to_num(0, 0, 0).abs().max())
        if got.shape != expected.shape or not torch.allclose(
            got, expected, 1e-3, 1e-3 * scale + 1e-6
        ):
            shapes = [list(x.shape) for x in flat.inputs(batch)]
            raise ExportError(
                f"On inputs of the shapes {shapes}, it gives other outputs than the student."
            )


def check_free(folder: Path, kind: str) -> None:
    """Refuse to replace anything in `folder` but an earlier export."""
    if (folder / _ABOUT).exists() and not holds_a_run(folder):
        return
    for name in (FORMATS.get(kind), _TOKENIZER):
        if name is not None and (folder / name).exists():
            raise ExportError(
                f"{folder / name} is no earlier export, and would be overwritten. Choose another "
                "export.folder."
            )


def export(
    student: nn.Module,
    task: BaseTask,
    batches: Sequence[Batch],
    kind: str,
    folder: Path,
    about: Mapping[str, Any],
    tokenizer: Any = None,
) -> Path:
    """Write a copy of `student` for the CPU. It is kept only if it gives the student's outputs.

    The first batch is the example. The check also runs the others, and a smaller and shorter one.
    `about` is what `student.json` says of the student.
    """
    if kind not in FORMATS:
        raise ExportError(f"The format is one of {', '.join(FORMATS)}, not '{kind}'.")
    example = batches[0]
    flat = _Flat(copy.deepcopy(student), task, example).cpu().eval()
    mask, smaller = padding_mask(example), first_rows(example, 1)
    free = (0,) if mask is None else (0, 1)
    if mask is not None and mask.shape[1] > 2:
        for key, value in example.items():
            if isinstance(value, Tensor) and value.shape[:2] == mask.shape:
                smaller[key] = smaller[key][:, :-1]
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder) as trial,
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            _check(
                _WRITERS[kind](flat, Path(trial, FORMATS[kind]), example, free),
                flat,
                [*batches, smaller],
            )
        except MissingPackage:
            raise
        except Exception as error:  # the exporters raise many kinds of their own
            reason = (
                str(error)
                if isinstance(error, DistillError)
                else f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            )
            if kind == "huggingface" and hasattr(student, "save_pretrained"):
                reason += (
                    " If it was pruned, its config may not express it: export it as safetensors, "
                    "and rebuild it with the run's plan.json."
                )
            raise ExportError(
                f"The export as {kind} failed, and nothing was kept. {reason}"
            ) from error
        if tokenizer is not None:
            tokenizer.save_pretrained(
                Path(trial, "student" if kind == "huggingface" else _TOKENIZER)
            )
        described = {"format": "distill.student", "version": 1, **about}
        write_text(Path(trial, _ABOUT), json.dumps(described, indent=2) + "\n")
        follow_umask(Path(trial))
        for made in Path(trial).iterdir():
            if made.is_dir():
                shutil.rmtree(folder / made.name, ignore_errors=True)
            made.replace(folder / made.name)
    return folder / FORMATS[kind]
