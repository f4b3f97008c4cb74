"""Tell which axes of a mask are which, where its shape alone does not say."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from distill.errors import ShapeMismatch


class MaskOrientation:
    """Tells `[batch, steps]` from `[steps, batch]`, also for a square mask.

    That is laid out as the last mask that was not square; before any, like the model's inputs.
    """

    def __init__(self, inputs_batch_axis: int) -> None:
        self._batch_axis = inputs_batch_axis
        self._is_seen = self._was_assumed = False

    def note(self, shape: Sequence[int], batch: int) -> None:
        """Learn from a mask of this shape, for a batch of this size."""
        if len(shape) < 2 or batch not in shape[:2]:
            return
        if shape[0] == shape[1]:
            self._was_assumed |= not self._is_seen and batch > 1
            return
        axis = list(shape).index(batch)
        if self._was_assumed and axis != self._batch_axis:
            raise ShapeMismatch(
                f"The mask {list(shape)} has its batch on axis {axis}, but an earlier, square one "
                f"was read with it on axis {self._batch_axis}, like the inputs. Transpose the "
                "mask, or start with a batch whose size is not its length."
            )
        self._batch_axis, self._is_seen, self._was_assumed = axis, True, False

    def batch_first(self, mask: Tensor, batch: int) -> Tensor:
        self.note(mask.shape, batch)
        is_second = mask.ndim > 1 and self._batch_axis == 1 and mask.shape[1] == batch
        return mask.transpose(0, 1) if is_second else mask


class FlatRows(NamedTuple):
    """Flattens masks for a variable whose first axis is the batch and its tokens together."""

    # 0 if each sample's tokens follow each other, and 1 if each step's samples do. None if the
    # ops do not tell, or a mask could be laid out either way.
    batch_axis: int | None

    def mask(self, mask: Tensor, rows: int) -> Tensor:
        """A mask of tokens, or of samples, with an entry for each row. Any other, as it is."""
        by_token = mask.ndim > 1 and mask.numel() == rows and len(mask) != rows
        by_sample = mask.ndim == 1 and 0 < len(mask) < rows and rows % len(mask) == 0
        if not (by_token or by_sample):
            return mask
        if self.batch_axis is None:
            raise ShapeMismatch(
                f"The variable's {rows} rows are its batch and tokens, flattened in an order that "
                f"the ops do not tell. Flatten the mask {list(mask.shape)} in the same way."
            )
        by_row = mask.reshape(len(mask), -1).expand(-1, rows // len(mask))
        return (by_row.T if self.batch_axis else by_row).flatten()
