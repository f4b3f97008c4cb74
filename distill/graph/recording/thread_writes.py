"""Tell a recorded run's changes from those that other threads made meanwhile."""

import threading
from collections import deque
from types import CodeType
from typing import Any

from distill.graph import sites
from distill.graph.recording.c_calls import CHANGING_FUNCTIONS, CHANGING_METHODS
from distill.graph.recording.references import references
from distill.graph.recording.snapshot import Change

_ASSIGNING = frozenset(
    """setattr delattr vars globals __dict__ __setattr__ register_buffer register_parameter
    add_module train eval _apply""".split()
)


class ThreadWrites:
    """A record of what the code that ran in this thread was able to write."""

    def __init__(self) -> None:
        self._is_alone = threading.active_count() == 1
        self._named: set[str] = set()
        self._assigned: set[str] = set()
        # Whether it has assigned to an attribute, and to an item, that it does not name.
        self._assigns_any = self._writes_items = self._writes_any_item = False
        self._changed: set[int] = set()

    def ran(self, code: CodeType) -> None:
        """Note the names that some code can assign to."""
        used = references(code)
        self._assigned |= used.assigned
        if sites.is_library(code) and code.co_qualname.startswith("Module."):
            return  # it writes only what its caller names
        self._named |= used.names
        self._assigns_any |= not _ASSIGNING.isdisjoint(used.read)
        writes_items = used.writes_items or not CHANGING_FUNCTIONS.isdisjoint(used.read)
        self._writes_items |= writes_items
        self._writes_any_item |= writes_items and used.reflects

    def called(self, builtin: Any) -> None:
        """Note the container that a method such as `append` changes."""
        if builtin.__name__ in CHANGING_METHODS:
            self._changed.add(id(builtin.__self__))

    def may_have_made(self, change: Change) -> bool:
        """Whether the run may have made this change. True if in doubt."""
        name, container = change.origin.attribute, change.container
        if self._is_alone:
            return True
        if container is None:  # a variable, an attribute, or an object such as a random generator
            return self._assigns_any or name in self._assigned or name in self._named
        if id(container) in self._changed or (self._writes_items and name in self._named):
            return True
        return self._writes_any_item and not isinstance(container, list | set | deque)
