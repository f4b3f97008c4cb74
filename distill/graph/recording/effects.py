"""When a run last did something that outlasts it. A teacher may only be cut short after that."""

import math
from operator import is_
from typing import Any

from torch import nn


class Effects:
    """The recorder's clock, and the times at which modules' attributes were seen to change."""

    def __init__(self) -> None:
        self._clock = 0
        self.last: float = 0
        # By the id of a module's attribute dict: its values, and when they last differed.
        self._attributes: dict[int, tuple[list[Any], int]] = {}

    def tick(self, running: nn.Module | None) -> int:
        self._clock += 1
        attributes = vars(running)
        if not self._unchanged(attributes):
            self._attributes[id(attributes)] = list(attributes.values()), self._clock
        return self._clock

    def _unchanged(self, attributes: dict[str, Any]) -> bool:
        seen = self._attributes.get(id(attributes), ((), 0))[0]
        return len(seen) == len(attributes) and all(map(is_, seen, attributes.values()))

    def happened(self) -> None:
        self.last = max(self.last, self._clock)

    def changed(self, container: Any) -> None:
        """Count a change that was found after the run."""
        timed = id(container) in self._attributes and self._unchanged(container)
        self.last = max(self.last, self._attributes[id(container)][1] if timed else math.inf)
