"""What the losses over several variables a side share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distill.errors import InputError
from distill.losses import masks
from distill.losses.base import Loss, cleaned
from distill.losses.convolutions import channels_first


class FeaturePair(NamedTuple):
    """One variable of each side, channels first, widened, and zero where `keep` is False."""

    student: Tensor
    teacher: Tensor
    keep: Tensor | None


def check_count(loss: Loss, student: Any, teacher: Any) -> None:
    """Raise unless both sides are lists of as many variables as the loss takes."""
    assert loss.takes_list is not None
    least, most = loss.takes_list
    lists = isinstance(student, list | tuple) and isinstance(teacher, list | tuple)
    if not lists or len(student) != len(teacher) or not least <= len(student) <= most:
        count = least if least == most else f"{least} or more"
        raise InputError(
            f"{type(loss).__name__} takes a list of {count} variables a side, as many for the "
            "student as for the teacher."
        )


def feature_pairs(
    loss: Loss, student: Any, teacher: Any, mask: Any, axis: Any
) -> list[FeaturePair]:
    """Two lists of variables as checked pairs. `mask` and `axis` are one for all, or lists too."""
    check_count(loss, student, teacher)

    def as_list(value: Any) -> Sequence[Any]:
        return value if isinstance(value, list | tuple) else [value] * len(student)

    pairs = []
    columns = zip(student, teacher, as_list(mask), as_list(axis), strict=True)
    for ours, theirs, pair_mask, told in columns:
        channels = loss.feature_axis(ours, told)
        loss.check_shapes(ours.shape, theirs.shape, channels)
        keep = None if pair_mask is None else masks.per_position(pair_mask, ours, channels)
        ours, theirs = (channels_first(side, channels) for side in cleaned(ours, theirs, keep))
        keep = None if keep is None else channels_first(keep, channels)
        pairs.append(FeaturePair(ours, theirs, keep))
    return pairs
