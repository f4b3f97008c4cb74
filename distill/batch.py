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
# In a batch: its labels are the student's own words, so no loss may take them for the truth.
SAMPLED = "sampled"
# What a tokeniser makes. A teacher that has its own form of the input sees none of the student's.
_STUDENTS_FORM = (INPUT, "input_ids", "attention_mask", "token_type_ids")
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


def teacher_prefix(name: str) -> str:
    """What the keys of one teacher's own form start with; without a name, of all teachers'."""
    return f"{TEACHER}{name}:" if name else TEACHER


def student_view(batch: Batch) -> Batch:
    """The batch as the student sees it."""
    return {key: value for key, value in batch.items() if not key.startswith(TEACHER)}


def teacher_view(batch: Batch, name: str = "") -> Batch:
    """The batch as a teacher sees it: with its own form of the input, if it has one."""
    for prefix in dict.fromkeys([teacher_prefix(name), TEACHER]):
        form = {
            key.removeprefix(prefix): value
            for key, value in batch.items()
            if key.startswith(prefix) and ":" not in key.removeprefix(prefix)
        }
        if form:
            shared = student_view(batch).items()
            return form | {key: x for key, x in shared if key not in (*form, *_STUDENTS_FORM)}
    return student_view(batch)


def first_rows(batch: Batch, count: int) -> Batch:
    """A batch of its first samples. An entry that has no row for each sample stays whole."""
    size = len(batch[INDEX])

    def cut(value: Any) -> Any:
        has_rows = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim > 0)
        return value[:count] if has_rows and len(value) == size else value

    return {key: cut(value) for key, value in batch.items()}


def main_output(output: Any) -> Tensor:
    """The tensor that is scored and exported: a model's logits, or else its first float tensor."""
    parts = trees.parts_of(output) or {}
    output = next((parts[key] for key in MAIN_OUTPUTS if parts.get(key) is not None), output)
    for tensor in trees.tensors_in(output, 0):
        if tensor.ndim and tensor.is_floating_point():
            return tensor
    raise InputError(f"The model returns a {type(output).__name__} with no tensor to score.")
