"""Track which indices of which axes are one channel, and so stay or go together.

An axis is an array with one atom for each index. Ops tie atoms together, or freeze them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from math import prod

import numpy as np
from numpy.typing import NDArray

Axis = NDArray[np.int64]

# The atoms below this are frozen, one for each reason. Atom 0 needs none: it is a batch, a
# position, a kernel, an input or an output.
_FROZEN = 4096


class ChannelRole(IntFlag):
    """What the model does with a channel."""

    # A layer or a product sums over it.
    READ = auto()
    HEADS = auto()
    RECURRENT = auto()
    # Two layers' outputs are added along it.
    RESIDUAL = auto()
    # Of the factors of an axis, this one should be what shrinks; and it has been picked as such.
    PREFERRED = auto()
    CHOSEN = auto()


@dataclass
class _Product:
    """One axis seen as several. Only one factor may shrink, or the rest would be ragged."""

    flat: Axis
    factors: Sequence[Axis]


def fixed(size: int, atom: int = 0) -> Axis:
    """An axis that keeps its size. It takes no memory."""
    return np.broadcast_to(np.int64(atom), (size,))


def _is_fixed(axis: Axis) -> bool:
    return not axis.strides[0] or not axis.size


def _spread(factors: Sequence[Axis], index: int) -> Axis:
    """The flat axis, if only the factor at `index` tells its channels apart."""
    sizes = list(map(len, factors))
    return np.tile(np.repeat(factors[index], prod(sizes[index + 1 :])), prod(sizes[:index]))


class Channels:
    """A union-find over atoms. The root of a frozen atom is its reason's."""

    def __init__(self) -> None:
        self._parent = np.arange(4 * _FROZEN)
        self._roles = np.zeros(len(self._parent), np.uint8)
        self._reasons = {"": 0}
        self._products: list[_Product] = []
        self.count = _FROZEN

    def fresh(self, size: int) -> Axis:
        """An axis of new atoms, tied to nothing."""
        if size < 2:
            return fixed(size)
        start, self.count = self.count, self.count + size
        if self.count > (room := len(self._parent)):
            self._parent = np.concatenate([self._parent, np.arange(room, 2 * self.count)])
            self._roles = np.concatenate([self._roles, np.zeros(2 * self.count - room, np.uint8)])
        return np.arange(start, self.count)

    def _atom(self, reason: str) -> int:
        return self._reasons.setdefault(reason, min(len(self._reasons), _FROZEN - 1))

    def fixed(self, size: int, reason: str = "") -> Axis:
        """An axis that keeps its size, for this reason."""
        return fixed(size, self._atom(reason))

    def roots(self, axis: Axis) -> Axis:
        """The atom that stands for each index's channel."""
        roots: Axis = self._parent[axis]
        while not np.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = self._parent[above]
            roots = self._parent[roots]
        self._parent[axis] = roots
        return roots

    def free(self, axis: Axis) -> Axis:
        """The roots of its atoms that are not frozen."""
        roots = axis[:0] if _is_fixed(axis) else self.roots(axis)
        return roots[roots >= _FROZEN]

    def reasons(self, axis: Axis) -> list[str]:
        """Why its frozen atoms are frozen, where that needs saying."""
        texts, roots = list(self._reasons), np.unique(self.roots(axis))
        return [texts[root] for root in roots if 0 < root < _FROZEN]

    def tie(self, first: Axis, *others: Axis) -> Axis:
        """Make the axes' channels the same, index by index. Returns the first."""
        for other in others:
            if other is first or (_is_fixed(first) and _is_fixed(other)):
                continue
            left, right = self.roots(first), self.roots(other)
            touched = np.concatenate([left, right])
            while (apart := (left != right) & (np.maximum(left, right) >= _FROZEN)).any():
                left, right = left[apart], right[apart]
                self._parent[np.maximum(left, right)] = np.minimum(left, right)
                left, right = self.roots(left), self.roots(right)
            if (marked := touched[self._roles[touched] > 0]).size:
                np.bitwise_or.at(self._roles, self.roots(marked), self._roles[marked])
        return first

    def freeze(self, axis: Axis, reason: str = "") -> None:
        if (free := self.free(axis)).size:
            self._parent[free] = self._atom(reason)

    def mark(self, axis: Axis, role: ChannelRole) -> None:
        self._roles[self.free(axis)] |= np.uint8(role)

    def role(self, axis: Axis) -> ChannelRole:
        return ChannelRole(int(np.bitwise_or.reduce(self._roles[self.free(axis)])))

    def split(self, flat: Axis, sizes: Sequence[int]) -> list[Axis]:
        """The factors of an axis that is seen as several of these sizes."""
        if not self.free(flat).size:
            return [fixed(size, int(self.roots(flat[:1]).sum())) for size in sizes]
        if len(flat) in sizes:
            return [flat if size > 1 else fixed(1) for size in sizes]
        factors = [self.fresh(size) for size in sizes]
        self._products.append(_Product(flat, factors))
        return factors

    def merge(self, factors: Sequence[Axis]) -> Axis:
        """The one axis that these are flattened into."""
        if len(factors) == 1:
            return factors[0]
        free = [index for index, factor in enumerate(factors) if self.free(factor).size]
        if len(free) == 1:
            return _spread(factors, free[0])
        if not free:
            return fixed(prod(map(len, factors)), self._reason_atom(factors))
        flat = self.fresh(prod(map(len, factors)))
        self._products.append(_Product(flat, factors))
        return flat

    def _reason_atom(self, frozen: Sequence[Axis]) -> int:
        """The atom of some frozen axes' reason, preferring one that is worth reporting."""
        return max((int(self.roots(axis[:1]).sum()) for axis in frozen), default=0)

    def _rank(self, factor: Axis) -> tuple[bool, bool, int]:
        role = self.role(factor)
        return (
            bool(role & (ChannelRole.HEADS | ChannelRole.PREFERRED)),
            ChannelRole.CHOSEN in role,
            len(factor),
        )

    def _settle(self, product: _Product, choose: bool) -> bool:
        """Pick the factor that shrinks, if only one can or `choose`. Returns whether it did."""
        factors = product.factors
        free = [index for index, factor in enumerate(factors) if self.free(factor).size]
        if not free:
            self.tie(product.flat, fixed(len(product.flat), self._reason_atom(factors)))
        elif not self.free(product.flat).size:
            for factor in factors:
                self.tie(factor, fixed(len(factor), self._reason_atom([product.flat])))
        elif len(free) == 1 or choose:
            best = max(free, key=lambda index: self._rank(factors[index]))
            for index in set(free) - {best}:
                self.freeze(factors[index])
            self.mark(factors[best], ChannelRole.CHOSEN)
            self.tie(product.flat, _spread(factors, best))
        else:
            return False
        return True

    def _forced(self, products: list[_Product]) -> list[_Product]:
        """Settle all that leave no choice, and return the rest."""
        count = -1
        while count != len(products):
            count, alike = len(products), dict[tuple[object, ...], _Product]()
            for product in (x for x in products if not self._settle(x, choose=False)):
                key = self.roots(product.flat).tobytes(), *map(len, product.factors)
                first = alike.setdefault(key, product)
                for pair in zip(first.factors, product.factors, strict=True):
                    self.tie(*pair)
            products = list(alike.values())
        return products

    def settle(self) -> None:
        """Decide which factor of each product shrinks. Grouped heads go first: they lead others."""
        waiting, self._products = self._forced(self._products), []
        others = [
            product
            for product in waiting
            if ChannelRole.HEADS not in self.role(product.flat)
            or not self._settle(product, choose=True)
        ]
        for product in self._forced(others):
            self._settle(product, choose=True)
