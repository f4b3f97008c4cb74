"""What every loss shares: its call, its precision, and its checks."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from distill.errors import InputError, ShapeMismatch


class Loss(nn.Module):
    """Called as `loss(student, teacher, mask=None)`; returns a mean over what the mask keeps.

    Losses use no op that autocast lowers, so they compute in float32 or wider under it too.
    """

    # Whether a learned adapter may stand between the student and this loss. Not for logits:
    # the adapter would learn the classes, and the student's own output would not.
    takes_adapter: ClassVar[bool] = False


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32, or in float64 if it already is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def require_same_shape(loss: Loss, student: Tensor, teacher: Tensor) -> None:
    if student.shape != teacher.shape:
        raise ShapeMismatch(
            f"{type(loss).__name__} needs equal shapes, but the student's is "
            f"{list(student.shape)} and the teacher's {list(teacher.shape)}."
        )


def class_axis(loss: Loss, logits: Tensor, axis: int) -> int:
    if not -logits.ndim <= axis < logits.ndim:
        raise InputError(f"{type(loss).__name__}: logits {list(logits.shape)} have no axis {axis}.")
    return axis % logits.ndim
