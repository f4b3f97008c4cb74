"""One variable of the student's against one of a teacher's, or against a target."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from distill.adapters import Adapter, Aligned, AttentionAdapter, ChannelSelector
from distill.adapters.mask_axes import FlatRows
from distill.errors import ShapeMismatch
from distill.losses import masks


class Repadding(NamedTuple):
    """How to pad a side that was packed, and so ends early, back to the other side's span."""

    # 0 for the student and 1 for the teacher, and each one's axis of steps.
    side: int
    axes: tuple[int, int]
    # Its length over the other's.
    ratio: float


def unpacked(value: Any) -> tuple[Any, Tensor | None]:
    """A packed sequence as `[batch, steps, ...]` with its lengths; anything else as it is."""
    if not isinstance(value, PackedSequence):
        return value, None
    padded, lengths = pad_packed_sequence(value, batch_first=True)
    return padded, lengths.to(padded.device)


def _lengthened(tensor: Tensor, axis: int, length: int) -> Tensor:
    missing = list(tensor.shape)
    missing[axis] = length - missing[axis]
    return torch.cat([tensor, tensor.new_zeros(missing)], axis) if missing[axis] > 0 else tensor


class Pairing(nn.Module):
    """Lines one of the student's variables up with a teacher's or a target, and with the mask."""

    def __init__(
        self,
        adapter: nn.Module | None = None,
        axis: int | None = None,
        *,
        equal: bool = False,
        repadding: Repadding | None = None,
        packed: bool = False,
        two_sided: bool = True,
    ) -> None:
        """Pair through `adapter`, if there is one.

        Args:
            axis: That of the features, where it is known and no adapter of ours gives it.
            equal: The shapes must be equal after the adapter.
            repadding: How to lengthen the one side that was packed.
            packed: Both sides were packed, so a mask may be longer than they are.
            two_sided: An adapter of ours lines both sides up, and does not only map the student's.
        """
        super().__init__()
        self.adapter, self.axis = adapter, axis
        # For a pruned student: what picks the teacher's channels, before any adapter.
        self.selection: ChannelSelector | None = None
        # If the variables have their batch and tokens flattened into one axis.
        self.flat_rows: FlatRows | None = None
        self._aligns = two_sided and isinstance(adapter, Adapter | AttentionAdapter)
        self._equal, self._repadding, self._packed = equal, repadding, packed

    @property
    def pads(self) -> bool:
        return self._packed or self._repadding is not None

    def _padded(self, student: Any, other: Any, mask: Any) -> tuple[Any, Any, Any]:
        """Both sides as padded tensors, and the mask with the lengths of a packed side in it."""
        both = unpacked(student), unpacked(other)
        sides = [side for side, _ in both]
        if self._repadding is not None:
            side, axes, ratio = self._repadding
            span = round(sides[1 - side].shape[axes[1 - side]] * ratio)
            sides[side] = _lengthened(sides[side], axes[side], span)
        elif self._packed and mask is not None and mask.ndim == 2 and len(mask) == len(sides[0]):
            mask = mask[:, : sides[0].shape[1]]
        known = [
            (side.shape[1], lengths)
            for side, (_, lengths) in zip(sides, both, strict=True)
            if lengths is not None
        ]
        if known:
            steps, lengths = max(known, key=lambda pair: pair[0])
            keep = torch.arange(steps, device=lengths.device) < lengths.unsqueeze(1)
            if mask is not None and self._repadding is None and mask.ndim == 2:
                mask = mask[:, :steps]
            # A mask at another rate says no more than the lengths do.
            if mask is not None and mask.shape in (keep.shape, keep.shape[:1]):
                keep = keep & masks.spread(mask, keep)
            mask = keep
        return sides[0], sides[1], mask

    def forward(self, student: Any, other: Any, mask: Any) -> tuple[Aligned, Any]:
        """The aligned pair; and the mask before any adapter, with any packed lengths in it."""
        ragged = isinstance(student, PackedSequence) or isinstance(other, PackedSequence)
        if ragged or self.pads:
            student, other, mask = self._padded(student, other, mask)
        if self.flat_rows is not None and isinstance(mask, Tensor):
            mask = self.flat_rows.mask(mask, len(student))
        if self.selection is not None:
            other = self.selection(other)
        adapter = self.adapter
        if self._aligns and isinstance(adapter, Adapter | AttentionAdapter):
            aligned = adapter.align(student, other, mask)
        elif adapter is not None:
            aligned = Aligned(adapter(self._zeroed(student, mask)), other, mask, self.axis)
        else:
            aligned = Aligned(student, other, mask, self.axis)
        if self._equal and aligned.student.shape != aligned.teacher.shape:
            raise ShapeMismatch(
                f"The student's variable is {list(student.shape)}, but the teacher's is "
                f"{list(other.shape)}, and shapes never broadcast. Adapters are chosen on the "
                "example, so it must reach both variables and show how they differ."
            )
        return aligned, mask

    def plain_mask(self, aligned: Aligned, mask: Tensor) -> Tensor:
        """The mask as it was given, if it still fits; else one entry for each new position."""
        adapter, keep, shape = self.adapter, aligned.keep, aligned.student.shape
        if (
            not isinstance(adapter, Adapter | AttentionAdapter)
            or keep is None
            or aligned.axis is None
        ):
            return mask
        covered = [size for axis, size in enumerate(shape) if axis != aligned.axis][: mask.ndim]
        if not adapter.moves_positions and (list(mask.shape) == covered or mask.ndim == len(shape)):
            return mask
        sizes = [-1 if axis == aligned.axis else size for axis, size in enumerate(shape)]
        return keep.expand(sizes).squeeze(aligned.axis)

    def _zeroed(self, student: Tensor, mask: Any) -> Tensor:
        """The variable, zero under the mask. A NaN there would reach an adapter's gradient."""
        if mask is None:
            return student
        try:
            return masks.zeroed(student, masks.spread(mask, student, self.axis))
        except ShapeMismatch:
            return student  # the mask is for what the adapter makes
