"""What the axes of a variable mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from distill.errors import InputError

ATTENTION = "bnqk"
UNKNOWN = "?"
_LETTERS = frozenset("bcsthwd" + UNKNOWN)


class Framing(NamedTuple):
    """The rate of an axis: how its positions lie on the input's frames."""

    # The input's frames from one position to the next. None if the positions are spread over the
    # whole input, whatever its length.
    stride: Fraction | None
    # The input's frames that it takes to give the first position, and that the example has.
    needs: int = 1
    input_length: int = 0


class Order(NamedTuple):
    """The order of the positions on one axis, where ops have moved them from the input's."""

    # None while a reshape hides the axis.
    axis: int | None
    size: int
    # The place in the input of each position, in one row or one for each sample, on the example.
    # A negative one stands for no place. None if they are not known.
    places: tuple[tuple[float, ...], ...] | None
    # The ops that moved them; and how many of those took indices that change with the batch.
    ops: tuple[str, ...] = ()
    data_dependent_moves: int = 0
    # Weights or random draws chose the order, so no other model has the same.
    is_arbitrary: bool = False

    def _gaps(self) -> list[float]:
        rows = ([place for place in row if place >= 0] for row in self.places or ())
        return [later - earlier for row in rows for earlier, later in pairwise(row)]

    @property
    def is_kept(self) -> bool:
        """Whether it is the input's. A steered move is only undone by another one."""
        is_sure = self.places is not None and self.data_dependent_moves % 2 == 0
        return is_sure and all(gap >= 0 for gap in self._gaps())

    @property
    def is_reversed(self) -> bool:
        gaps = self._gaps()
        return self.data_dependent_moves % 2 == 0 and any(gaps) and all(gap <= 0 for gap in gaps)

    def is_like(self, other: "Order") -> bool:
        """Whether two variables in these orders have the same place at each position."""
        if (
            self.is_arbitrary
            or other.is_arbitrary
            or self.data_dependent_moves != other.data_dependent_moves
        ):
            return False
        if self.places is not None and other.places is not None:
            return self.places == other.places
        return self.ops == other.ops


@dataclass(frozen=True)
class Layout:
    """A letter for each axis, and what is special about a sequence.

    The letters are b (batch), c (channels or features), s (steps of a loop), t (tokens or
    frames), and d, h, w (space). Attention maps are "bnqk": batch, heads, queries and keys.
    """

    axes: str
    # Tokens at either end that stand for no position: class, distillation and register tokens.
    before: int = 0
    after: int = 0
    # The rows and columns of patches that the other tokens are, row by row.
    grid: tuple[int, int] | None = None
    # The steps or tokens are in the reverse of the input's order.
    backwards: bool = False
    # For a sequence that was packed, and so ends with its longest sample: its length before that.
    padded: int | None = field(default=None, repr=False)
    # Positions that are neither in the input's order nor in its reverse.
    shuffled: tuple[Order, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, layout: Any) -> "Layout":
        """A user's layout, checked: a `Layout`, its letters, or a dict of its fields."""
        known = {entry.name for entry in fields(cls)}
        values = vars(layout) if isinstance(layout, Layout) else layout
        values = {"axes": values} if isinstance(values, str) else values
        if not isinstance(values, Mapping) or not {"axes"} <= set(values) <= known:
            raise InputError(f"A layout is letters such as 'btc', or a Layout, not {layout!r}.")
        axes, grid = str(values["axes"]).lower().replace("nchw", "bchw"), values.get("grid")
        has_batch_and_channels = axes.count("b") == axes.count("c") == 1
        if axes != ATTENTION and not (has_batch_and_channels and _LETTERS.issuperset(axes)):
            raise InputError(
                f"The axes {axes!r} need one b (batch) and one c (channels), and s (steps), t "
                f"(tokens) or d, h, w (space) for the rest. Attention maps are '{ATTENTION}'."
            )
        extras = values.get("before", 0), values.get("after", 0)
        sides = grid if isinstance(grid, tuple | list) and len(grid) == 2 else (None,)
        if any(type(count) is not int or count < 0 for count in extras) or (
            grid is not None and any(type(side) is not int or side < 1 for side in sides)
        ):
            raise InputError(f"In {layout!r}, before and after are counts, and grid is two sizes.")
        return cls(axes, *extras, grid and (grid[0], grid[1]), bool(values.get("backwards")))

    @property
    def features(self) -> int | None:
        return self.axes.index("c") if "c" in self.axes else None

    @property
    def positions(self) -> list[int]:
        """The axes other than batch and features."""
        return [index for index, letter in enumerate(self.axes) if letter not in "bc"]

    def with_features(self, axis: int) -> "Layout":
        """With the features on `axis`, and every other unknown axis a position."""
        letters = self.axes[:axis] + "c" + self.axes[axis + 1 :]
        count = letters.count(UNKNOWN)
        for letter in "t" if count == 1 else ("d" * count + "hw")[-count:]:
            letters = letters.replace(UNKNOWN, letter, 1)
        return replace(self, axes=letters)
