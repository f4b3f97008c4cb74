"""A snapshot of Python containers and variables.

It shows what a run changed, undoes those changes, and later tells whether all is still as it was.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import call, is_
from typing import Any, NamedTuple

from distill import trees

MISSING = object()
# Python itself adds these to a class, when it first needs them.
_CLASS_CACHES = frozenset({"__slotnames__", "__annotations__", "__annotations_cache__"})

Equality = Callable[[Any, Any], bool]


class Origin(NamedTuple):
    """The way by which a value was reached from the model, a global or a closure."""

    path: str
    # The last attribute or variable on the way.
    attribute: str
    # The global, closure or class variable that the way began at; empty for the model itself.
    root: str = ""

    @classmethod
    def variable(cls, name: str) -> "Origin":
        return cls(name, name, name)

    def attribute_of(self, name: str) -> "Origin":
        return Origin(f"{self.path}.{name}" if self.path else name, name, self.root)

    def item(self, key: Any) -> "Origin":
        return Origin(f"{self.path}[{key}]", self.attribute, self.root)


@dataclass(frozen=True)
class Change:
    """One thing that differs from the snapshot."""

    origin: Origin
    # The container whose contents changed. None where a variable or an attribute was assigned.
    container: Any
    before: Any
    undo: Callable[[], Any]


def same(first: Any, second: Any) -> bool:
    """Whether no code could tell the two apart, but by their identity."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(map(same, first, second))
    if type(first) is float:
        return repr(first) == repr(second)  # which tells the two zeros apart
    return trees.is_plain(first) and not hasattr(first, "__dict__") and bool(first == second)


def _base(mapping: dict[Any, Any]) -> Any:
    """The class whose methods reach a dict's real entries. A subclass's may compute or refuse."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def entries(container: Any) -> dict[Any, Any]:
    """A dict's real entries, or a class's own members."""
    if isinstance(container, type):
        return {key: x for key, x in vars(container).items() if key not in _CLASS_CACHES}
    return dict(_base(container).items(container))


def _views(container: Any) -> list[Any]:
    """Iterables that follow what a container holds."""
    if isinstance(container, type):
        return [vars(container), vars(container).values()]
    if isinstance(container, dict):
        return [_base(container).keys(container), _base(container).values(container)]
    return [container]


def _assign(container: Any, key: Any, value: Any) -> None:
    if not isinstance(container, type):
        if value is MISSING:
            _base(container).pop(container, key, None)
        else:
            _base(container).__setitem__(container, key, value)
    elif value is MISSING:
        type.__delattr__(container, key)
    else:
        type.__setattr__(container, key, value)


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        _base(container).clear(container)
        for key, value in saved.items():
            _assign(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


class _WatchedContainer(NamedTuple):
    """A watched container, and a copy of what it held."""

    live: Any
    saved: Any
    origin: Origin
    # It is a class or an object's `__dict__`, whose keys are attributes.
    has_attributes: bool

    def changes(self, is_same: Equality) -> Iterable[Change]:
        live, saved = self.live, self.saved
        if self.has_attributes:
            now = entries(live)
            for key in saved | now:
                before = saved.get(key, MISSING)
                if not is_same(before, now.get(key, MISSING)):
                    undo = lambda key=key, before=before: _assign(live, key, before)  # noqa: E731
                    yield Change(self.origin.attribute_of(str(key)), None, before, undo)
            return
        old, new = (list(chain.from_iterable(_views(x))) for x in (saved, live))
        if len(old) != len(new) or not all(map(is_same, old, new)):
            yield Change(self.origin, live, None, lambda: _refill(live, saved))


@dataclass(frozen=True)
class _WatchedVariable:
    """A watched variable, and the value that it had."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]
    saved: Any
    origin: Origin


class Snapshot:
    """Containers and variables, each with what it held when it was added."""

    def __init__(self) -> None:
        self._containers: list[_WatchedContainer] = []
        self._variables: list[_WatchedVariable] = []
        # Mostly modules' tables of hooks, which are not worth an entry while they stay empty.
        self._empty: list[Any] = []
        self._empty_origins: list[Origin] = []
        self._classes: list[type] = []
        self._conditions: list[Callable[[], Any]] = []
        # How many values a guard would compare.
        self.size = 0

    def add_container(self, container: Any, origin: Origin, has_attributes: bool = False) -> None:
        """Watch a dict, list, set, deque or class."""
        saved = entries(container) if isinstance(container, dict | type) else list(container)
        self._containers.append(_WatchedContainer(container, saved, origin, has_attributes))
        self.size += len(saved) + 1

    def add_empty(self, tables: Iterable[Any], owner: Origin) -> None:
        """Watch the empty dicts and sets of one object."""
        for table in tables:
            self._empty.append(table)
            self._empty_origins.append(owner)

    def _promote_filled(self) -> None:
        """Watch the tables that were empty, and no longer are, like any other container."""
        if any(self._empty):
            pairs = list(zip(self._empty, self._empty_origins, strict=True))
            self._empty, self._empty_origins = [], []
            for table, owner in pairs:
                if table:
                    is_dict = isinstance(table, dict)
                    saved: Any = {} if is_dict else []
                    self._containers.append(_WatchedContainer(table, saved, owner, is_dict))
                else:
                    self.add_empty([table], owner)

    def add_variable(
        self, read: Callable[[], Any], write: Callable[[Any], Any], origin: Origin
    ) -> Any:
        """Watch the state behind a getter and a setter. Returns its value."""
        self._variables.append(_WatchedVariable(read, write, read(), origin))
        self.size += 1
        return self._variables[-1].saved

    def add_condition(self, read: Callable[[], Any]) -> None:
        """Guard a value that no run changes, and so is never restored."""
        self._conditions.append(read)

    def add_library_class(self, kind: type) -> None:
        """Guard a class that is never restored, since its library may patch it too."""
        self._classes.append(kind)

    def collectors(self, roots: set[str]) -> list[Origin]:
        """The containers under these variables that have gained tensors."""

        def count(container: Any) -> int:
            return len(trees.tensors_in(list(_views(container)[-1])))

        self._promote_filled()
        under = (entry for entry in self._containers if entry.origin.root in roots)
        return [entry.origin for entry in under if count(entry.live) > count(entry.saved)]

    def forget(self, roots: set[str]) -> None:
        """Leave out all that was reached through these variables."""
        if roots:
            pairs = zip(self._empty, self._empty_origins, strict=True)
            kept = [pair for pair in pairs if pair[1].root not in roots]
            self._empty, self._empty_origins = [x for x, _ in kept], [x for _, x in kept]
        self._containers = [x for x in self._containers if x.origin.root not in roots]
        self._variables = [x for x in self._variables if x.origin.root not in roots]

    def changes(self, is_same: Equality = same) -> list[Change]:
        self._promote_filled()
        changes = [
            change
            for entry in self._containers
            if entry.saved or _views(entry.live)[0]
            for change in entry.changes(is_same)
        ]
        for variable in self._variables:
            if not same(variable.read(), variable.saved):
                undo = lambda variable=variable: variable.write(variable.saved)  # noqa: E731
                changes.append(Change(variable.origin, None, variable.saved, undo))
        return changes

    def guard(self, is_same: Equality = same) -> Callable[[], bool]:
        """A test, quick enough for every step, that all is still as it is now."""
        self._promote_filled()
        every_view = [
            *(_views(entry.live) for entry in self._containers),
            *map(_views, self._classes),
        ]
        empty = [*self._empty, *(views[0] for views in every_view if not len(views[0]))]
        filled = [view for views in every_view if len(views[0]) for view in views]
        reads = [variable.read for variable in self._variables] + self._conditions

        def read() -> list[Any]:
            return [*chain.from_iterable(filled), *map(call, reads)]

        lengths, saved = list(map(len, filled)), read()

        def holds() -> bool:
            if any(empty) or list(map(len, filled)) != lengths:
                return False
            now = read()
            if all(map(is_, now, saved)):
                return True
            return all(new is old or is_same(new, old) for new, old in zip(now, saved, strict=True))

        return holds
