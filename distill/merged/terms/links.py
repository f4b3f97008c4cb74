"""One loss between the student's variables and one teacher's, or a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from distill.adapters import Adapter, Aligned, AttentionAdapter
from distill.adapters.mask_axes import MaskOrientation
from distill.batch import IGNORED
from distill.errors import InputError
from distill.losses import Loss, Tally, masks
from distill.losses.base import declarations, widened
from distill.merged.terms.batch_parts import BatchParts
from distill.merged.terms.pairing import Pairing
from distill.routing import Signature

# After a mask's name: a whole sample counts if any of its positions does.
ANY = ":any"
# After the name of a language model's labels: a position counts if the next one has a label.
NEXT = ":next"
# After the name of a decoder's labels: a position counts if it has one.
KNOWN = ":known"
MODIFIERS = ANY, NEXT, KNOWN


@dataclass(frozen=True)
class LinkNames:
    """Where a link's tensors come from, by merged name. `target` and `mask` may be keywords."""

    student: tuple[str, ...]
    teacher: tuple[str, ...]
    target: str | None
    mask: str | None
    # The loss takes lists, even of one variable.
    listed: bool = False
    # One of `MODIFIERS`, or nothing; and for `ANY`, the axis on which the inputs have their batch.
    modifier: str = ""
    by_sample: int | None = None
    # Keyword of the loss -> a teacher's parameter.
    weights: dict[str, str] = field(default_factory=dict)

    @property
    def variables(self) -> tuple[str, ...]:
        return *self.student, *self.teacher, *self.weights.values()

    def mask_from(self, value: Any) -> Any:
        """The mask that the value of `mask=` stands for, after `:next` or `:known`."""
        if self.modifier not in (NEXT, KNOWN) or value is None:
            return value
        if not isinstance(value, Tensor) or value.ndim != 2 or value.is_floating_point():
            raise InputError(f"'{self.mask}{self.modifier}' needs labels of shape [batch, tokens].")
        counts = value if value.dtype is torch.bool else value != IGNORED
        return functional.pad(counts[:, 1:], (0, 1)) if self.modifier == NEXT else counts

    @property
    def sources(self) -> list[str]:
        """The names of its target and its mask."""
        return [name for name in (self.target, self.mask) if name is not None]


def _kept(tensor: Any, mask: Tensor, features: int | None) -> Any:
    """The positions that count, as `[positions, ...]`."""
    if tensor is None:
        return None
    keep = masks.spread(mask, tensor, features)
    axes = masks.covered_axes(mask, tensor.shape, features)
    axes = [axis for axis in axes if keep.shape[axis] == tensor.shape[axis]]
    keep = keep.reshape([tensor.shape[axis] for axis in axes])
    return tensor.movedim(axes, list(range(len(axes))))[keep]


def _as_tally(value: Any, size: Tensor | int) -> Tally:
    """What a user's loss returned: a mean, or a sum with its count."""
    paired = isinstance(value, tuple) and len(value) == 2
    number = value[0] if paired else value
    if not isinstance(number, Tensor) or number.numel() != 1:
        got = f"shape {list(number.shape)}" if isinstance(number, Tensor) else repr(number)
        raise InputError(f"it must return one number in a tensor, or (sum, count), not {got}.")
    number = number.reshape(())
    return Tally(number, value[1]) if paired else Tally(widened(number) * size, size)


class Link(nn.Module):
    """One loss between the student's variables and one teacher's, or a target.

    `share` is its part of a term that has several teachers.
    """

    def __init__(
        self, loss: Callable[..., Any], ends: LinkNames, pairings: Sequence[Pairing], share: float
    ) -> None:
        super().__init__()
        self.loss, self.ends, self.share = loss, ends, share
        self.pairings = nn.ModuleList(pairings)
        self._pairings = list(pairings)
        self._takes_mask = "mask" in Signature.of(loss).names
        self._mask_orientation = MaskOrientation(ends.by_sample or 0)
        # While a batch is run in parts: the other parts, if its loss needs them.
        self.batch_parts: BatchParts | None = None

    @cached_property
    def declared(self) -> Loss:
        """What its loss needs and promises."""
        return declarations(self.loss)

    @property
    def depends_on_batch(self) -> bool:
        """Whether its loss on a sample depends on the other samples."""
        return self.declared.compares_samples(self.ends.weights)

    @property
    def classes(self) -> int | None:
        """How many leading classes of each side its adapter keeps, if it cuts any."""
        adapter = self._pairings[0].adapter
        return adapter.plan.needs.classes if isinstance(adapter, Adapter) else None

    @cached_property
    def takes_rows(self) -> bool:
        """Whether its loss is a sum over positions, of logits that no adapter moves."""
        loss, ends = self.declared, self.ends
        if ends.teacher:
            by_row = loss.sums_positions and not (ends.target or ends.weights)
        else:
            by_row = loss.is_cross_entropy and not loss.on_whole_output
        if not by_row or ends.listed or loss.axis not in (None, -1):
            return False
        pairing, adapter = self._pairings[0], self._pairings[0].adapter
        only_cuts = isinstance(adapter, Adapter) and len(adapter.notes()) == bool(self.classes)
        is_plain = (adapter is None or only_cuts) and pairing.selection is None and not pairing.pads
        return is_plain and self.ends.modifier != ANY

    @property
    def adapters(self) -> list[nn.Module | None]:
        """Each variable's adapter; None where it goes to the loss as it is."""
        adapters = []
        for pairing in self._pairings:
            adapter = pairing.adapter
            is_idle = isinstance(adapter, Adapter | AttentionAdapter) and not adapter.notes()
            adapters.append(pairing.selection if adapter is None or is_idle else adapter)
        return adapters

    @property
    def has_flat_rows(self) -> bool:
        """Whether its variables have their batch and tokens on one axis."""
        return self._pairings[0].flat_rows is not None

    def note_example_mask(self, shape: Sequence[int], batch: int) -> None:
        """Remember where the example's mask has its batch, for later masks that are square."""
        if len(shape) < 2 or shape[0] == shape[1]:
            return
        self._mask_orientation.note(shape, batch)
        for pairing in self._pairings:
            if isinstance(pairing.adapter, Adapter):
                pairing.adapter.mask_orientation.note(shape, batch)

    def _by_sample(self, mask: Any, student: Any) -> Tensor:
        """Whether each sample has a position that counts."""
        keep = masks.as_booleans(mask, student.data)
        if isinstance(student, Tensor) and not self.has_flat_rows:
            keep = self._mask_orientation.batch_first(keep, len(student))
        return keep.reshape(len(keep), -1).any(1)

    def forward(self, variables: Mapping[str, Any], target: Any, mask: Any) -> Tally:
        ends, loss = self.ends, self.declared
        if loss.on_whole_output:
            output = variables[ends.student[0]]
            if loss.forward_is_tally:
                return loss.tally(output, target)
            return _as_tally(loss(output, target) if ends.target else loss(output), 1)
        names = [*ends.student, *ends.teacher]
        if loss.forward_is_tally and ends.target:
            names.append(ends.target)
        for name in names:
            value = target if name == ends.target else variables[name]
            if not isinstance(value, Tensor | PackedSequence):
                raise InputError(f"'{name}' is a {type(value).__name__}, not a tensor.")
        if ends.by_sample is not None and mask is not None:
            mask = self._by_sample(mask, variables[ends.student[0]])
        others = [variables[name] for name in ends.teacher] or [target] * len(ends.student)
        paired = [
            pairing(variables[name], other, mask)
            for pairing, name, other in zip(self._pairings, ends.student, others, strict=True)
        ]
        keywords = {"target": target} if ends.teacher and ends.target is not None else {}
        if not loss.forward_is_tally:
            return self._call_loss(paired, keywords)
        keywords |= {keyword: variables[name] for keyword, name in ends.weights.items()}
        if self.batch_parts is not None:
            return self.batch_parts.tally(loss, paired[0][0], **keywords)
        columns: Any = zip(*(pair for pair, _ in paired), strict=True)
        aligned: Any = map(list, columns) if ends.listed else paired[0][0]
        student, other, keep, axis = aligned
        return loss.tally(student, other, keep, axis=axis, **keywords)

    def _call_loss(self, paired: list[tuple[Aligned, Any]], keywords: dict[str, Any]) -> Tally:
        """Call a loss whose `tally` cannot be used, with the mask or on just what that keeps."""
        pairs = [aligned for aligned, _ in paired]
        student, axis = pairs[0].student, pairs[0].axis
        ours, theirs = [x.student for x in pairs], [x.teacher for x in pairs]
        if paired[0][1] is None:
            axis = (1 if student.ndim >= 4 else -1) if axis is None else axis
            size = masks.positions(student, None, axis) if student.ndim > 1 else student.numel()
        else:
            by_pairing = zip(self._pairings, paired, strict=True)
            plain_masks = [pairing.plain_mask(*pair) for pairing, pair in by_pairing]
            size = plain_masks[0].count_nonzero().to(student.device)
            if self._takes_mask:
                keywords["mask"] = plain_masks if self.ends.listed else plain_masks[0]
            else:
                axes = [pair.axis for pair in pairs]
                ours, theirs = (
                    list(map(_kept, side, plain_masks, axes)) for side in (ours, theirs)
                )
                keywords = {
                    name: _kept(value, plain_masks[0], axis) for name, value in keywords.items()
                }
                if not len(ours[0]):
                    return Tally(ours[0].sum(), 0)
        sides = [ours, theirs] if self.ends.teacher or self.ends.target else [ours]
        arguments: Sequence[Any]
        if self.ends.listed:
            arguments = sides if self.ends.teacher else [ours, *theirs[: len(sides) - 1]]
        else:
            arguments = [side[0] for side in sides]
        return _as_tally(self.loss(*arguments, **keywords), size)
