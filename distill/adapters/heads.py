"""The adapter for attention maps."""

import math

from torch import Tensor, nn
from torch.nn import functional

from distill.adapters.adapter import Aligned
from distill.adapters.plan import AdapterPlan, Side
from distill.losses.attention import pair_mask


def _without_extras(maps: Tensor, side: Side) -> Tensor:
    before, after = side.layout.before, side.layout.after
    return maps[:, :, before : maps.shape[2] - after, before : maps.shape[3] - after]


def _renormalised(maps: Tensor) -> Tensor:
    total = maps.sum(3, keepdim=True)
    return maps / total.masked_fill(total == 0, 1)


class AttentionAdapter(nn.Module):
    """Averages neighbouring heads until both sides have as many: their greatest common divisor.

    Where the sides have other class or register tokens, it drops them, and scales each query's
    probabilities to sum to 1 again.
    """

    moves_positions = True

    def __init__(self, plan: AdapterPlan) -> None:
        super().__init__()
        self.plan = plan
        self._counts = [side.example.shape[1] for side in plan.sides]
        self.heads = math.gcd(*self._counts)

    def notes(self) -> list[str]:
        """Phrases for what the adapter does."""
        student, teacher = self._counts
        notes = []
        if student != teacher:
            notes.append(f"heads {student} and {teacher} averaged to {self.heads}")
        if self.plan.student.drops_extras:
            notes.append("extra tokens dropped")
        return notes

    def __repr__(self) -> str:
        return "; ".join(self.notes())

    def _grouped(self, maps: Tensor, side: Side) -> Tensor:
        if side.drops_extras:
            maps = _without_extras(maps, side)
        return maps if maps.shape[1] == self.heads else maps.unflatten(1, (self.heads, -1)).mean(2)

    def _keep(self, mask: Tensor, maps: list[Tensor]) -> Tensor:
        """The mask of queries and keys, from one of either side's tokens, less any extras."""
        for side_maps, side in zip(maps, self.plan.sides, strict=True):
            before, after = side.layout.before, side.layout.after
            if mask.ndim == 2 and mask.shape[1] + before + after in side_maps.shape[2:]:
                mask = functional.pad(mask, (before, after), value=1)
            if mask.ndim == 1 or mask.shape[-1] in side_maps.shape[2:]:
                keep = pair_mask(mask, side_maps)
                return _without_extras(keep, side) if side.drops_extras else keep
        return pair_mask(mask, maps[0])

    def align(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Aligned:
        keep = None if mask is None else self._keep(mask, [student, teacher])
        sides = list(map(self._grouped, (student, teacher), self.plan.sides))
        if self.plan.student.drops_extras:
            sides = [side if keep is None else side.masked_fill(~keep, 0) for side in sides]
            sides = list(map(_renormalised, sides))
        return Aligned(sides[0], sides[1], keep, 1)
