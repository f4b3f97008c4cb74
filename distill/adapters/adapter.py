"""The adapter for features and logits."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from distill.adapters import arrange
from distill.adapters.mask_axes import MaskOrientation
from distill.adapters.plan import AdapterPlan, Side
from distill.adapters.rates import Windows, find_rate, grows_at, relative
from distill.errors import ShapeMismatch
from distill.layout import Framing
from distill.losses import masks


class Aligned(NamedTuple):
    """A student's tensor and a teacher's as a loss takes them, with their mask."""

    student: Tensor
    teacher: Tensor
    # The mask. From an adapter, it is booleans of their rank, of size 1 where it covers no axis.
    keep: Tensor | None
    # Where their features are.
    axis: int | None


class Projection(nn.Linear):
    """A linear map of the last axis, whatever the order of the axes in memory."""

    def reset_parameters(self) -> None:
        """Reset as `nn.Linear` does, or between equal widths to the identity."""
        if self.in_features != self.out_features:
            super().reset_parameters()
        else:
            nn.init.eye_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_meta or not torch.is_autocast_enabled(input.device.type):
            input = input.to(self.weight.dtype)
        if input.ndim == 4 and input.stride(3) != 1:  # a convolution needs no copy of it
            weight = self.weight[..., None, None]
            return functional.conv2d(input.movedim(3, 1), weight, self.bias).movedim(1, 3)
        return super().forward(input)


def _sizes(sizes: list[int]) -> str:
    return "x".join(map(str, sizes))


def _side_notes(side: Side, role: str) -> list[str]:
    layout, notes = side.layout, []
    if side.drops_extras and (extras := layout.before + layout.after):
        notes.append(f"{role} drops {extras} extra token{'s' if extras > 1 else ''}")
    if side.becomes_map:
        notes.append(f"{role}'s tokens as a {_sizes(side.sizes[-2:])} map")
    return notes


class Adapter(nn.Module):
    """Lines up two variables and their mask, as a plan says.

    Whichever side has more positions is brought down to the other's, so nothing is made up. Only
    the student's width changes. The results have the teacher's order of axes, but batch first
    for a built-in loss. Tokens that were made into a map have their features on axis 1.
    """

    def __init__(
        self, plan: AdapterPlan, inputs_batch_axis: int = 0, for_tally: bool = True
    ) -> None:
        super().__init__()
        self.plan, self.mask_orientation = plan, MaskOrientation(inputs_batch_axis)
        student, teacher = plan.sides
        reshaped = teacher.becomes_map or teacher.becomes_vector
        self._batch_axis = 0 if for_tally or reshaped else teacher.layout.axes.index("b")
        widths = student.example.width, teacher.example.width
        self.projection = Projection(*widths) if plan.projects else None
        self._axis = 1 if reshaped else teacher.layout.axes.index("c")
        pairs = list(zip(student.sizes, teacher.sizes, strict=False))
        self._rates = [find_rate(max(pair), min(pair)) if min(pair) else None for pair in pairs]
        self._kinds = [a + b for a, b in zip(student.letters, teacher.letters, strict=False)]
        # How the student's positions lie on the teacher's, where the ops' strides tell.
        self._strides = [
            relative(student.framing(n), teacher.framing(n)) for n in range(len(pairs))
        ]
        # For each side: the other's axes of positions, each with how this side's lie on it.
        self._on_other = [
            [
                (axis, relative(side.framing(n), other.framing(n)))
                for n, axis in enumerate(other.layout.positions)
            ]
            for side, other in (plan.sides, plan.sides[::-1])
        ]
        self._rates_differ = any(x is not None and x.stride != 1 for x in self._strides)
        # Lengths that were equal on the example may differ later in loops, and after unlike
        # windows. Elsewhere that is a fault.
        self._resizes = [
            a != b or ("s" in kind and for_tally) or framing not in (None, Framing(Fraction(1)))
            for (a, b), kind, framing in zip(pairs, self._kinds, self._strides, strict=True)
        ]
        self._takes_masks_as_they_are = not self.moves_positions and all(
            side.layout.axes[-1] == "c" and not (side.becomes_map or side.becomes_vector)
            for side in plan.sides
        )
        self._idle = not self.notes() and teacher.layout.axes.index("b") == self._batch_axis
        self._idle &= plan.needs.same_positions

    @property
    def moves_positions(self) -> bool:
        moved = (
            side.layout.backwards or side.drops_extras or side.layout.axes[0] != "b"
            for side in self.plan.sides
        )
        return self.plan.resizes or self._rates_differ or any(moved)

    def notes(self) -> list[str]:
        """Phrases for what the adapter does on the example."""
        plan, (student, teacher) = self.plan, self.plan.sides
        notes = _side_notes(student, "student") + _side_notes(teacher, "teacher")
        if not plan.needs.same_positions:
            return []
        if student.layout.backwards != teacher.layout.backwards:
            notes.append(f"{'student' if student.layout.backwards else 'teacher'} reversed")
        places = [(x.layout.axes.index("b"), x.layout.features) for x in plan.sides]
        ranks = {len(x.layout.axes) for x in plan.sides}
        if (places[0] != places[1] and len(ranks) == 1) or (
            student.becomes_vector and len(ranks) > 1
        ):
            notes.append(f"axes {student.layout.axes} against {teacher.layout.axes}")
        if plan.resizes:
            common = list(map(min, student.sizes, teacher.sizes))
            verb = "sampled" if self._kinds[0] == "ss" else "pooled"
            notes += [
                f"{role} {verb} {_sizes(side.sizes)} -> {_sizes(common)}"
                for role, side in (("student", student), ("teacher", teacher))
                if side.sizes != common
            ]
        elif self._rates_differ:
            notes.append("the finer side pooled to the other's rate")
        if plan.needs.classes is not None:
            notes.append(f"the first {plan.needs.classes} classes")
        if self.projection is not None:
            notes.append(f"linear {student.example.width} -> {teacher.example.width}")
        return notes

    def __repr__(self) -> str:
        return "; ".join(self.notes())

    def forward(self, student: Tensor) -> Tensor:
        """Apply only the learned map, to the student's variable as it comes."""
        if self.projection is None:
            return student
        axis = self.plan.student.layout.axes.index("c")
        projected: Tensor = self.projection(student.movedim(axis, -1))
        return projected.movedim(-1, axis)

    def align(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Aligned:
        """Both variables and the mask, lined up."""
        plan = self.plan
        if mask is None and self._idle and student.shape == teacher.shape:
            return Aligned(student, teacher, None, self._axis)
        tensors = student, teacher
        sides_now = self._sides_for(tensors)
        keeps = self._masks(mask, tensors, sides_now)
        sides = list(map(arrange.arranged, tensors, sides_now))
        if not plan.needs.same_positions:
            return self._apart(sides, keeps)
        student, teacher, keep = self._resized(sides, keeps)
        if (classes := plan.needs.classes) is not None:
            student, teacher = student[..., :classes], teacher[..., :classes]
        if self.projection is not None:
            # A NaN under the mask would reach the projection's gradient.
            counted = keep if keep is None or keep.shape[-1] == 1 else keep.any(-1, keepdim=True)
            student = self.projection(masks.zeroed(student, counted))
        keep = None if keep is None else self._placed(keep)
        return Aligned(self._placed(student), self._placed(teacher), keep, self._axis)

    def _placed(self, tensor: Tensor) -> Tensor:
        """A tensor in the common form, with its axes where the loss wants them."""
        if self.plan.student.layout.backwards and self.plan.teacher.layout.backwards:
            tensor = tensor.flip(1)
        tensor = tensor if self._axis == tensor.ndim - 1 else tensor.movedim(-1, self._axis)
        return tensor.transpose(0, 1) if self._batch_axis else tensor

    def _sides_for(self, tensors: Sequence[Tensor]) -> list[Side]:
        """The sides for this call, with patches on a grid like the other side's present map."""
        sides = list(self.plan.sides)
        if sides[0].becomes_map != sides[1].becomes_map:
            patches = int(sides[1].becomes_map)
            area = arrange.permuted(tensors[1 - patches], sides[1 - patches]).shape[-3:-1]
            sides[patches] = arrange.on_grid_of(sides[patches], tensors[patches], area)
        return sides

    def _on_mask(self, mask: Tensor, other: Tensor, index: int) -> list[Framing | None]:
        """How a side's positions lie on a mask: one of the other side's, or else of the input's."""
        side = self.plan.sides[index]
        framings = [side.framing(n) for n in range(len(side.example.shape) - 2)]
        for n, (axis, on_other) in enumerate(self._on_other[index]):
            if on_other is not None and mask.shape[n + 1 : n + 2] == other.shape[axis : axis + 1]:
                framings[n] = on_other
        return framings

    def _masks(
        self, mask: Tensor | None, tensors: Sequence[Tensor], sides: Sequence[Side]
    ) -> list[Tensor | None]:
        """The mask in each side's common form, or None for a side that it does not fit."""
        if mask is None:
            return [None, None]
        mask = masks.as_booleans(mask, tensors[0])
        mask_shape = list(mask.shape)
        if mask.ndim < tensors[0].ndim and any(side.layout.axes[1] == "b" for side in sides):
            batch = tensors[0].shape[sides[0].layout.axes.index("b")]
            mask = self.mask_orientation.batch_first(mask, batch)

        shapes = tensors[0].shape, tensors[1].shape
        if self._takes_masks_as_they_are and shapes[0][:-1] == shapes[1][:-1] == mask.shape:
            keep = mask.unsqueeze(-1)  # the usual case, and quick
            return [keep, None if self.plan.needs.same_positions else keep]
        framings = [self._on_mask(mask, tensors[1 - n], n) for n in range(2)]

        def fitted(guesses: bool) -> list[Tensor | None]:
            return [
                arrange.mask_for(mask, tensors[n], sides[n], framings[n], guesses) for n in range(2)
            ]

        # A mask that fits one side is pooled along with it, so the other side needs no guess.
        keeps = fitted(guesses=not self.plan.needs.same_positions)
        if all(keep is None for keep in keeps):
            keeps = fitted(guesses=True)
        if all(keep is None for keep in keeps):
            raise ShapeMismatch(
                f"A mask of shape {mask_shape} does not fit {list(tensors[0].shape)} or "
                f"{list(tensors[1].shape)}. It needs the batch, and then the leading axes of "
                "positions, at either's resolution or the input's."
            )
        return keeps

    def _apart(self, sides: list[Tensor], keeps: list[Tensor | None]) -> Aligned:
        """Both sides for a loss on whole samples: features last, and padding zeroed."""
        known = next((keep for keep in keeps if keep is not None), None)
        if known is None:
            return Aligned(sides[0], sides[1], None, -1)
        if any(keep is None and x.ndim > 2 for x, keep in zip(sides, keeps, strict=True)):
            raise ShapeMismatch("The mask fits only the shorter side. Give the longer side's.")
        student, teacher = map(masks.zeroed, sides, keeps)
        return Aligned(student, teacher, known.flatten(1).any(1), -1)

    def _resized(
        self, sides: list[Tensor], keeps: list[Tensor | None]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        shapes = [list(side.shape[:-1]) for side in sides]
        if shapes[0] == shapes[1] and not self._rates_differ:
            return sides[0], sides[1], _in_both(keeps)
        allowed = zip(*shapes, [False, *self._resizes], strict=True)
        if any(a != b and not (free and min(a, b)) for a, b, free in allowed):
            return sides[0], sides[1], None  # the loss's own check gives the shapes
        if self._kinds == ["hh", "ww"] and keeps == [None, None]:
            size = list(map(min, shapes[0][1:], shapes[1][1:]))
            return _pooled_map(sides[0], size), _pooled_map(sides[1], size), None
        for axis in range(1, len(shapes[0])):
            strides = self._strides[axis - 1]
            if shapes[0][axis] != shapes[1][axis] or (strides is not None and strides.stride != 1):
                self._resize_axis(sides, keeps, axis)
        return sides[0], sides[1], _in_both(keeps)

    def _windows(self, lengths: Sequence[int], position: int, masked: bool) -> tuple[int, Windows]:
        """Which side is the finer on an axis of positions, and its windows."""
        kind, strides = self._kinds[position], self._strides[position]
        longer = int(lengths[1] > lengths[0])
        framings = [side.framing(position) for side in self.plan.sides]
        is_stretched = any(x is not None and x.stride is None for x in framings)
        # Space, and loops without padding, pair end with end. Padded time keeps its rate.
        if not set(kind) <= set("st") or (kind == "ss" and not masked) or is_stretched:
            return longer, Windows(max(lengths), min(lengths), None)
        example = [side.sizes[position] for side in self.plan.sides]
        if strides is not None and strides.stride is not None:
            fine = longer if strides.stride == 1 else int(strides.stride > 1)
            rate = max(strides.stride, 1 / strides.stride)
            gains = [now - then for now, then in zip(lengths, example, strict=True)]
            if grows_at(rate, gains[fine], gains[1 - fine]):
                return fine, Windows(lengths[fine], lengths[1 - fine], rate)
        # A side that keeps the example's length may have a stride that follows the input's.
        expected = None if min(lengths) == min(example) else self._rates[position]
        return longer, Windows.between(max(lengths), min(lengths), expected)

    def _resize_axis(self, sides: list[Tensor], keeps: list[Tensor | None], axis: int) -> None:
        # A mask of whole samples has size 1 here, and marks no padding.
        covers = [
            keep is not None and keep.shape[axis] == side.shape[axis]
            for keep, side in zip(keeps, sides, strict=True)
        ]
        masked = any(keep is not None and keep.shape[axis] > 1 for keep in keeps)
        fine, windows = self._windows([side.shape[axis] for side in sides], axis - 1, masked)
        kind = self._kinds[axis - 1]
        if kind == "ss":
            sides[fine] = windows.end(sides[fine], axis, self.plan.sides[fine].layout.backwards)
        else:
            sides[fine] = windows.mean(sides[fine], axis)
        sides[1 - fine] = sides[1 - fine].narrow(axis, 0, windows.count)
        for index, keep in enumerate(keeps):
            if keep is not None and covers[index]:
                pooled = windows.whole(keep, axis) if index == fine else keep
                keeps[index] = pooled.narrow(axis, 0, windows.count)


def _in_both(keeps: Sequence[Tensor | None]) -> Tensor | None:
    student, teacher = keeps
    if student is None or teacher is None:
        return teacher if student is None else student
    return student & teacher


def _pooled_map(features: Tensor, size: list[int]) -> Tensor:
    if list(features.shape[1:3]) == size:
        return features
    return functional.adaptive_avg_pool2d(features.movedim(3, 1), (size[0], size[1])).movedim(1, 3)
