"""A batch: a dict with a model's inputs and any labels. Also, a model's main output."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from distill import trees
from distill.errors import InputError

Batch = dict[str, Any]
# The student's first argument, by position; the labels; and each sample's place in its data set.
INPUT, LABELS, INDEX = "input", "labels", "sample_index"
# What the keys of a teacher's own form of the input start with.
TEACHER = "teacher_"
# The keys of a mask that is nonzero where a sequence is not padding.
MASKS = ("attention_mask", "mask")
# The label of a sample, token or pixel that has none.
IGNORED = -100
# The keys under which models return their main output, in order of preference.
MAIN_OUTPUTS = ("logits", "out", "last_hidden_state")


def mask_key(batch: Mapping[str, Any]) -> str | None:
    """The key of the batch's padding mask, if it has one."""
    return next((key for key in MASKS if key in batch), None)


def padding_mask(batch: Mapping[str, Any]) -> Tensor | None:
    key = mask_key(batch)
    return None if key is None else batch[key]


def main_output(output: Any) -> Tensor:
    """The tensor that is scored and exported: a model's logits, or else its first float tensor."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in MAIN_OUTPUTS if key in output), output)
    for tensor in trees.tensors_in(output, 0):
        if tensor.ndim and tensor.is_floating_point():
            return tensor
    raise InputError(f"The model returns a {type(output).__name__} with no tensor to score.")
