"""Decide from two variables' shapes and layouts how to line them up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from distill.adapters.rates import fitted_grid
from distill.errors import AmbiguousAxes, ShapeMismatch, WouldBroadcast
from distill.layout import ATTENTION, UNKNOWN, Framing, Layout, Order

# How many class and register tokens a model may have without the ops having shown them.
_MOST_EXTRA_TOKENS = 8


class ShapeAndLayout(NamedTuple):
    """A variable's shape on the example, and what its axes mean."""

    shape: Sequence[int]
    layout: Layout

    @property
    def width(self) -> int:
        return self.shape[self.layout.axes.index("c")]

    @property
    def sizes(self) -> list[int]:
        """The sizes of its axes of positions."""
        return [self.shape[axis] for axis in self.layout.positions]

    @property
    def letters(self) -> str:
        return "".join(self.layout.axes[axis] for axis in self.layout.positions)


@dataclass(frozen=True)
class AdapterNeeds:
    """What a loss asks of its two sides."""

    same_width: bool = True
    same_positions: bool = True
    # No learned map may change the width. `classes`, if set, is how many to keep of each side.
    on_logits: bool = False
    classes: int | None = None
    # The user has named the axes, so even a size of 1 is no slip.
    axes_named: bool = False
    # Learn a linear map even between equal widths.
    linear: bool = False


@dataclass(frozen=True)
class Side:
    """One variable, and what to do with its tokens."""

    example: ShapeAndLayout
    drops_extras: bool = False
    becomes_map: bool = False
    # A map of one position, against a vector.
    becomes_vector: bool = False
    # How each axis of its positions lies on the input, as far as the ops tell.
    framings: tuple[Framing | None, ...] = ()

    def framing(self, position: int) -> Framing | None:
        return self.framings[position] if position < len(self.framings) else None

    @property
    def layout(self) -> Layout:
        return self.example.layout

    @property
    def sizes(self) -> list[int]:
        """The sizes of its positions on the example, once its tokens are dealt with."""
        sizes, layout = self.example.sizes, self.layout
        if self.becomes_map:
            return [*sizes[:-1], *(layout.grid or ())]
        if self.drops_extras:
            return [*sizes[:-1], sizes[-1] - layout.before - layout.after]
        return [] if self.becomes_vector else sizes

    @property
    def letters(self) -> str:
        letters = self.example.letters
        return letters[:-1] + "hw" if self.becomes_map else letters[: len(self.sizes)]


@dataclass(frozen=True)
class AdapterPlan:
    """What an adapter does to each side, for a loss with these needs."""

    student: Side
    teacher: Side
    needs: AdapterNeeds

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.student, self.teacher

    @property
    def on_attention(self) -> bool:
        return self.student.layout.axes == ATTENTION

    @property
    def projects(self) -> bool:
        learns = self.needs.same_width and not (self.needs.on_logits or self.on_attention)
        differ = self.student.example.width != self.teacher.example.width
        return learns and (differ or self.needs.linear)

    @property
    def resizes(self) -> bool:
        return self.needs.same_positions and self.student.sizes != self.teacher.sizes


def _guesses(side: ShapeAndLayout) -> list[ShapeAndLayout]:
    """The side, or what it may be: features last or first, the likelier one first."""
    shape, layout = side
    if layout.features is not None:
        return [side]
    unknown = [axis for axis, letter in enumerate(layout.axes) if letter == UNKNOWN]
    ends = dict.fromkeys(unknown[:1] + unknown[-1:] if len(unknown) > 2 else unknown[::-1])
    guesses = [ShapeAndLayout(shape, layout.with_features(axis)) for axis in ends]
    # Images are square more often than a width equals a side.
    square = [x for x in guesses if len(x.sizes) > 1 and x.sizes[-1] == x.sizes[-2]]
    return square if len(square) == 1 else guesses


def _settled(
    student: ShapeAndLayout, teacher: ShapeAndLayout
) -> tuple[ShapeAndLayout, ShapeAndLayout]:
    """Both sides with a feature axis. Where the ops did not tell, the other side's sizes may."""
    pairs = list(product(_guesses(student), _guesses(teacher)))
    if len(pairs) == 1:
        return pairs[0]
    fitting = [pair for pair in pairs if pair[0].sizes == pair[1].sizes]
    alike = [pair for pair in fitting if pair[0].layout.features == pair[1].layout.features]
    if alike and (len(alike) == 1 or list(student.shape) == list(teacher.shape)):
        return alike[0]
    if len(fitting) == 1:
        return fitting[0]
    of_one_width = [pair for pair in pairs if pair[0].width == pair[1].width]
    if not fitting and len(of_one_width) == 1 and len(pairs) == 2:
        return of_one_width[0]
    raise AmbiguousAxes(
        "Their ops do not tell which axis holds the features. Say so with axes=(student's, "
        "teacher's), such as axes=('btc', 'bct'): b is the batch, c the features, t tokens or "
        "frames, and h and w space."
    )


def _on_grid(tokens: ShapeAndLayout, like: Sequence[int]) -> Side:
    """A side of tokens as a map."""
    layout, count = tokens.layout, tokens.sizes[-1]
    patches = count - layout.before - layout.after
    grid = layout.grid or fitted_grid(patches, (like[-2], like[-1]))
    if grid is not None and grid[0] * grid[1] == patches and tokens.letters[-1] != "s":
        gridded = ShapeAndLayout(tokens.shape, replace(layout, grid=grid))
        return Side(gridded, drops_extras=True, becomes_map=True)
    fewer = (count - extra for extra in range(1, _MOST_EXTRA_TOKENS + 1) if extra < count)
    grid = next(filter(None, (fitted_grid(n, (like[-2], like[-1])) for n in fewer)), (1, count))
    example = Layout(layout.axes.replace("s", "t"), before=count - grid[0] * grid[1], grid=grid)
    raise AmbiguousAxes(
        f"One is a map, and the ops do not tell how the other's {count} positions lie on it. If "
        f"they are patches, say so in axes=(student's, teacher's), such as with {example}."
    )


def _sides(student: ShapeAndLayout, teacher: ShapeAndLayout) -> tuple[Side, Side]:
    student_sizes, teacher_sizes = student.sizes, teacher.sizes
    if not (student_sizes and teacher_sizes):
        if len(student_sizes + teacher_sizes) == 1 or set(student_sizes + teacher_sizes) - {1}:
            raise ShapeMismatch(
                "One is a vector and the other has positions. Pick two of a kind, or pass "
                "adapter=<a module> that pools the student's."
            )
        return Side(student, becomes_vector=True), Side(teacher, becomes_vector=True)
    if len(student_sizes) + 1 == len(teacher_sizes):
        return _on_grid(student, teacher_sizes), Side(teacher)
    if len(student_sizes) == len(teacher_sizes) + 1:
        return Side(student), _on_grid(teacher, student_sizes)
    if len(student_sizes) != len(teacher_sizes):
        raise ShapeMismatch("They have different numbers of axes. Pass adapter=<a module>.")
    first, second = student.layout, teacher.layout
    if first.grid and second.grid and first.grid != second.grid:
        return _on_grid(student, first.grid), _on_grid(teacher, second.grid)
    extras = first.before + first.after, second.before + second.after
    moved = first.before != second.before and extras[0] == extras[1]
    drops = student_sizes[-1] != teacher_sizes[-1] or moved
    return (
        Side(student, drops_extras=drops and extras[0] > 0),
        Side(teacher, drops_extras=drops and extras[1] > 0),
    )


def _attention(
    student: ShapeAndLayout, teacher: ShapeAndLayout, needs: AdapterNeeds
) -> AdapterPlan:
    if len(student.shape) != 4 or len(teacher.shape) != 4:
        raise ShapeMismatch("An attention map, [batch, heads, queries, keys], pairs with another.")
    drops = list(student.shape[2:]) != list(teacher.shape[2:])
    sides, left = [], []
    for shape, layout in (student, teacher):
        sides.append(
            Side(ShapeAndLayout(shape, replace(layout, axes=ATTENTION)), drops_extras=drops)
        )
        dropped = layout.before + layout.after if drops else 0
        left.append([size - dropped for size in shape[2:]])
    if left[0] != left[1]:
        raise ShapeMismatch(
            "Attention maps need the same tokens, apart from class and register tokens, which "
            "axes=(student's, teacher's) can name, as in Layout('bnqk', before=1)."
        )
    return AdapterPlan(sides[0], sides[1], needs)


def _check_widths(student: ShapeAndLayout, teacher: ShapeAndLayout, needs: AdapterNeeds) -> None:
    if needs.classes is not None and needs.classes > min(student.width, teacher.width):
        raise ShapeMismatch(f"A vocabulary of {needs.classes} does not fit in both.")
    if needs.on_logits and needs.classes is None and student.width != teacher.width:
        raise ShapeMismatch(
            "A loss on logits needs the same positions and classes in both. If one vocabulary is "
            f"only padded further, pass vocabulary={min(student.width, teacher.width)}."
        )


def _check_order(student: Layout, teacher: Layout) -> None:
    both = student.shuffled, teacher.shuffled
    if len(both[0]) == len(both[1]) and all(map(Order.is_like, *both)):
        return
    role, orders = ("student", both[0]) if both[0] else ("teacher", both[1])
    raise AmbiguousAxes(
        f"The {role}'s positions have been moved by {', '.join(dict.fromkeys(orders[0].ops))}, and "
        "are not known to be in the input's order or in its reverse. Pick a variable from before "
        "that, or from after they are put back. If they correspond as they are, say so with "
        f"axes=('{student.axes}', '{teacher.axes}')."
    )


def plan(student: ShapeAndLayout, teacher: ShapeAndLayout, needs: AdapterNeeds) -> AdapterPlan:
    """Decide how to line the two up, or raise `ShapeMismatch`, to which the caller adds names."""
    for shape, layout in (student, teacher):
        if len(layout.axes) != len(shape) or len(shape) < 2:
            raise ShapeMismatch(f"The axes '{layout.axes}' do not describe {list(shape)}.")
        if layout.before + layout.after >= max(shape[axis] for axis in layout.positions or [1]):
            raise ShapeMismatch(f"{layout} leaves no position of {list(shape)}.")
    batches = {shape[layout.axes.index("b")] for shape, layout in (student, teacher)}
    if len(batches - {-1}) > 1:
        raise ShapeMismatch(
            "Their batches differ. If one is not batch first, say so with axes=(student's, "
            "teacher's), such as axes=('btc', 'tbc')."
        )
    if ATTENTION in (student.layout.axes, teacher.layout.axes):
        return _attention(student, teacher, needs)
    if not needs.same_positions:
        return AdapterPlan(Side(_guesses(student)[0]), Side(_guesses(teacher)[0]), needs)
    student, teacher = _settled(student, teacher)
    _check_order(student.layout, teacher.layout)
    _check_widths(student, teacher, needs)
    first, second = _sides(student, teacher)
    for *sizes, letter, other in zip(
        first.sizes, second.sizes, first.letters, second.letters, strict=True
    ):
        if min(sizes) == 1 < max(sizes) and not needs.axes_named and "s" not in (letter, other):
            raise WouldBroadcast(
                "One has a single position where the other has several, and shapes never "
                f"broadcast. To average over them, pass axes=('{student.layout.axes}', "
                f"'{teacher.layout.axes}')."
            )
    return AdapterPlan(first, second, needs)
