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
    assert loss.takes_list is not None
    least, most = loss.takes_list
    lists = isinstance(student, list | tuple) and isinstance(teacher, list | tuple)
    if not lists or len(student) != len(teacher) or not least <= len(student) <= most:
        count = least if least == most else f"{least} or more"
        raise InputError(
            f"{type(loss).__name__} takes a list of {count} variables a side, as many for the "
            "student as for the teacher."
        )


def levels(loss: Loss, student: Any, teacher: Any, mask: Any, axis: Any) -> list[FeaturePair]:
    """`mask` and `axis` are each one for all the variables, or a list with one for each."""
    check_count(loss, student, teacher)

    def for_each(given: Any) -> Sequence[Any]:
        return given if isinstance(given, list | tuple) else [given] * len(student)

    found = []
    for ours, theirs, own_mask, told in zip(
        student, teacher, for_each(mask), for_each(axis), strict=True
    ):
        own = loss.feature_axis(ours, told)
        loss.check_shapes(ours.shape, theirs.shape, own)
        keep = None if own_mask is None else masks.per_position(own_mask, ours, own)
        ours, theirs = (channels_first(side, own) for side in cleaned(ours, theirs, keep))
        found.append(FeaturePair(ours, theirs, None if keep is None else channels_first(keep, own)))
    return found
