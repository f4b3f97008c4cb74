"""The Python state that a run can read: attributes, globals, closures and what they hold.

One snapshot serves three ends. It shows what a run changed, it undoes those changes, and it
later tells whether a recorded program still holds.
"""

import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from operator import getitem, is_
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from distill.graph import hooks, trees
from distill.graph.recording.probes import Probe, cell_contents, probe_for
from distill.graph.recording.references import references

_CONTAINERS = (dict, list, set, deque)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_OBJECT_DEPTH = 4
# Objects from these modules keep books of their own, which no result depends on.
_BOOKKEEPERS = frozenset({"logging", "typing", "torch._ops", "_io", "weakref", "warnings"})
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy"}
_CACHE: Any = type(cache(id))
_MISSING = object()


@dataclass(frozen=True)
class Origin:
    """How a value was reached."""

    path: str
    # The last attribute or variable on the way.
    attribute: str
    # The global, closure or class variable that the way began at; empty for the model itself.
    root: str = ""
    depth: int = 0

    def attribute_of(self, name: str, cost: int = 0) -> "Origin":
        path = f"{self.path}.{name}" if self.path else name
        return Origin(path, name, self.root, self.depth + cost)

    def item(self, key: Any) -> "Origin":
        return Origin(f"{self.path}[{key}]", self.attribute, self.root, self.depth)


@dataclass(frozen=True)
class Change:
    origin: Origin
    holder: Any
    before: Any


def _same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return trees.is_plain(first) and bool(first == second)


def _contents(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container


def _pairs(container: dict[Any, Any]) -> dict[Any, Any]:
    """A dict's real entries. A subclass's own methods may import, compute or refuse."""
    return dict(container.items() if type(container) is OrderedDict else dict.items(container))


def _differing(container: Any, saved: Any, same: Callable[[Any, Any], bool]) -> list[Any]:
    """The keys at which a dict changed; for another container, `[None]` if it did."""
    if isinstance(container, dict):
        now = _pairs(container)
        return [k for k in saved | now if not same(saved.get(k, _MISSING), now.get(k, _MISSING))]
    return [] if len(saved) == len(container) and all(map(same, saved, container)) else [None]


class State:
    """A snapshot that grows as a run reaches more code."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        # Things whose workings cannot be seen, each with what it is.
        self.opaque: list[tuple[Origin, str]] = []
        self._caches: list[tuple[Any, int]] = []
        self.read: set[str] = {"forward", "__call__"}
        self.read_outside_hooks: set[str] = set()
        self._hooks = {getattr(hook, "__code__", None) for hook in hooks.forward_hooks(model)}
        self._tallied: set[str] = set()
        self._seen: dict[int, Any] = {}
        # (container, a copy of it, origin, whether its keys are attributes)
        self._wholes: list[tuple[Any, Any, Origin, bool]] = []
        self._items: dict[tuple[int, Any], tuple[Any, Any, Any, Origin]] = {}
        self._namespaces: list[Any] = []
        self._functions: dict[CodeType, list[FunctionType]] = {}
        self._running: set[CodeType] = set()
        self._waiting: deque[tuple[Any, Origin]] = deque()
        self._watch(model, Origin("", ""))
        objects = [leaf for leaf in trees.leaves(inputs, 0) if not isinstance(leaf, Tensor)]
        self._watch(objects, Origin("inputs", "inputs"))

    def enter(self, frame: FrameType) -> None:
        """Watch what the code of `frame` names, before it runs."""
        code, used = frame.f_code, references(frame.f_code)
        self._running.add(code)
        self.read |= used.read
        if code not in self._hooks:
            self.read_outside_hooks |= used.read
        self._tallied |= used.tallied
        names = used.read | used.tallied | set(code.co_names)
        for name in names & frame.f_globals.keys():
            self._watch_item(frame.f_globals, name, Origin(name, name, name))
        for namespace in self._namespaces:
            self._watch_names(namespace, names)
        for function in self._functions.get(code, ()):
            self._watch_closure(function)
        self._drain()

    def _watch(self, value: Any, origin: Origin) -> None:
        self._waiting.append((value, origin))
        self._drain()

    def _drain(self) -> None:
        while self._waiting:
            value, origin = self._waiting.popleft()
            if id(value) not in self._seen and not trees.is_plain(value):
                self._seen[id(value)] = value
                self._waiting.extend(self._visit(value, origin))

    def _visit(self, value: Any, origin: Origin) -> Iterator[tuple[Any, Origin]]:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value, origin.path
        elif isinstance(value, (*_CONTAINERS, tuple)):
            if not isinstance(value, tuple):
                self._keep(value, origin, attributes=False)
            items = _pairs(value).items() if isinstance(value, dict) else enumerate(value)
            yield from ((item, origin.item(key)) for key, item in items if not trees.is_plain(item))
        elif isinstance(value, (type, ModuleType)):
            self._watch_namespace(value)
        elif isinstance(value, FunctionType):
            self._functions.setdefault(value.__code__, []).append(value)
            if value.__code__ in self._running:
                self._watch_closure(value)
            yield from self._visit_object(value, origin)
        elif isinstance(value, (MethodType, classmethod, staticmethod, property, partial)):
            for name in ("__func__", "__self__", "fget", "func", "args", "keywords"):
                yield getattr(value, name, None), origin
        elif probe := probe_for(value):
            self._watch_item(probe, None, origin)
        elif isinstance(value, torch.jit.ScriptFunction):
            self.opaque.append((origin, "a TorchScript function"))
        elif isinstance(value, nn.Module):
            yield from self._visit_object(value, origin)
        elif type(value).__module__ not in _BOOKKEEPERS and origin.depth < _OBJECT_DEPTH:
            if isinstance(value, Iterator):
                self.opaque.append((origin, "an iterator"))
            elif isinstance(value, _CACHE):
                self._caches.append((value, value.cache_info().misses))
            yield from self._visit_object(value, origin)
            self._watch_slots(value, origin)

    def _watch_slots(self, value: Any, origin: Origin) -> None:
        slotted = (kind for kind in type(value).__mro__ if vars(kind).get("__slots__"))
        for name, slot in (item for kind in slotted for item in vars(kind).items()):
            if isinstance(slot, MemberDescriptorType):
                holder = Probe(partial(getattr, value, name, None), partial(slot.__set__, value))
                self._watch_item(holder, name, origin.attribute_of(name, cost=1), owner=value)

    def clear_filled_caches(self) -> None:
        """Empty each `functools` cache that has gained an entry. They cannot be restored."""
        for cached, misses in self._caches:
            if cached.cache_info().misses != misses:
                cached.cache_clear()

    def _visit_object(self, value: Any, origin: Origin) -> Iterator[tuple[Any, Origin]]:
        is_module = isinstance(value, nn.Module)
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is not dict:
            return
        is_code = is_module or isinstance(value, FunctionType)
        self._keep(attributes, origin, attributes=True)
        yield type(value), origin
        for name, item in attributes.items():
            if is_module and name in _MEMBERS:
                if isinstance(item, dict):
                    self._keep(item, origin, attributes=True)
                yield from ((member, origin.attribute_of(key)) for key, member in item.items())
            elif not trees.is_plain(item):
                yield item, origin.attribute_of(str(name), cost=int(not is_code))

    def _keep(self, container: Any, origin: Origin, attributes: bool) -> None:
        saved = _pairs(container) if isinstance(container, dict) else list(container)
        self._wholes.append((container, saved, origin, attributes))

    def _watch_item(self, holder: Any, key: Any, origin: Origin, owner: Any = None) -> None:
        identity = id(holder if owner is None else owner), key
        if identity not in self._items:
            self._items[identity] = holder, key, holder[key], origin
            self._waiting.append((holder[key], origin))

    def _watch_namespace(self, namespace: type | ModuleType) -> None:
        is_class = isinstance(namespace, type)
        package = str(namespace.__module__ if is_class else namespace.__name__).partition(".")[0]
        if package not in _TRUSTED_PACKAGES:
            self._namespaces.append(namespace)
            self._watch_names(namespace, self.read | self._tallied)
        elif namespace is os:
            self._waiting.append((os.environ, Origin("os.environ", "environ", "environ")))
        elif isinstance(namespace, type) and issubclass(namespace, nn.Module):
            self._watch_names(namespace, {"forward"})
        if isinstance(namespace, type):
            self._waiting.extend((base, Origin("", "")) for base in namespace.__bases__)

    def _watch_names(self, namespace: Any, names: frozenset[str] | set[str]) -> None:
        members = vars(namespace)
        for name in names & members.keys():
            holder = Probe(partial(members.get, name), partial(setattr, namespace, name))
            origin = Origin(f"{namespace.__name__}.{name}", name, name)
            self._watch_item(holder, name, origin, owner=namespace)

    def _watch_closure(self, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            read = partial(cell_contents, cell)
            holder = Probe(read, partial(setattr, cell, "cell_contents"))
            self._watch_item(holder, None, Origin(name, name, name), owner=cell)
        name = function.__name__
        self._waiting.append(((function.__defaults__, function.__kwdefaults__), Origin(name, name)))

    def drop_tallies(self) -> list[Origin]:
        """Stop watching counters and logs outside the model that its code never reads.

        They count how often the Python really ran, and cannot change a result. One that
        collects tensors is different: its owner wants them. Those are kept, and returned.
        """
        tallies = self._tallied - self.read
        collectors = [
            origin
            for container, saved, origin, _ in self._wholes
            if origin.root in tallies and len(trees.tensors_in(list(_contents(container))))
            > len(trees.tensors_in(saved))
        ]  # fmt: skip
        tallies -= {origin.root for origin in collectors}
        self._wholes = [entry for entry in self._wholes if entry[2].root not in tallies]
        self._items = {
            key: item for key, item in self._items.items() if item[3].root not in tallies
        }
        return collectors

    def changes(self) -> list[Change]:
        """What differs from the snapshot."""
        found = []
        for container, saved, origin, attributes in self._wholes:
            if container or saved:
                for key in _differing(container, saved, _same):
                    where = origin.attribute_of(key) if attributes else origin
                    found.append(Change(where, container, saved.get(key) if attributes else None))
        for holder, key, saved, origin in self._items.values():
            if not _same(_get(holder, key), saved):
                found.append(Change(origin, holder, saved))
        return found

    def restore(self) -> None:
        for container, saved, _, _ in self._wholes:
            if (container or saved) and _differing(container, saved, is_):
                if isinstance(container, dict):
                    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
                    base.clear(container)
                    for key, value in saved.items():
                        base.__setitem__(container, key, value)
                else:
                    container.clear()
                    (container.update if isinstance(container, set) else container.extend)(saved)
        for holder, key, saved, _ in self._items.values():
            if not _same(_get(holder, key), saved):
                holder[key] = saved

    def guard(self) -> Callable[[], bool]:
        """A test, quick enough for every step, that the state is still as it is now."""
        empty = [entry[0] for entry in self._wholes if not entry[0]]
        filled = [entry[0] for entry in self._wholes if entry[0]]
        views = list(map(_contents, filled))
        holders = [item[0] for item in self._items.values()]
        keys = [item[1] for item in self._items.values()]

        def read() -> list[Any]:
            return [*chain.from_iterable(views), *map(getitem, holders, keys)]

        lengths, saved = list(map(len, filled)), read()

        def holds() -> bool:
            if any(empty) or list(map(len, filled)) != lengths:
                return False
            try:
                now = read()
            except KeyError:  # a global was deleted
                return False
            return all(map(is_, now, saved)) or all(map(_same, now, saved))

        return holds


def _get(holder: Any, key: Any) -> Any:
    return holder.get(key, _MISSING) if isinstance(holder, Mapping) else holder[key]
