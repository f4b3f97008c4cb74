"""The Python state that a model's code can read: attributes, globals, closures and the code itself.

The walk has no depth limit. It follows the attributes of modules and classes once some code names
them, or as soon as any code uses reflection. What it cannot see into, it reports.
"""

import logging
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial, partialmethod
from operator import is_
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.graph import private, sites
from distill.graph.recording import c_objects
from distill.graph.recording.namespaces import Namespaces, Reached, in_library
from distill.graph.recording.references import References, nested_code
from distill.graph.recording.snapshot import MISSING, Change, Origin, Snapshot, entries

# With more values than this, guarding them would take longer than running the model's Python.
_MAX_VALUES = 1_000_000
_CONTAINERS = (dict, list, set, deque)
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_TABLES_OF_MODULES = [name for name, x in vars(nn.Module()).items() if isinstance(x, dict | set)]
_GENERATING = ("namedtuple_", "distill.graph.")
# The parts of PyTorch whose globals a layer's result depends on, and which users patch.
_LAYERS = ("torch.nn.modules.", "torch.backends")
# The attributes through which callable objects written in C hold others.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    MethodWrapperType: ("__self__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    defaultdict: ("default_factory",),
}
_CODE = (FunctionType, classmethod, staticmethod, property, cached_property, partialmethod)


class ReachableState:
    """The Python state that the code passed to `enter` can reach, in a growing snapshot."""

    def __init__(self, model: nn.Module) -> None:
        self.snapshot = Snapshot()
        # What was reached, by kind.
        self.tensors: dict[int, tuple[Tensor, Origin]] = {}
        self.containers: list[Origin] = []
        self.functions: list[tuple[FunctionType, Origin]] = []
        self.builtins: list[Any] = []
        self.generators: list[Origin] = []
        # Things whose workings cannot be seen, each with what it is.
        self.opaque: list[tuple[Origin, str]] = []
        # By its id: in how many ways an object was reached.
        self.routes: Counter[int] = Counter()
        # The names that the model's own code reads, and those that it only adds to.
        self.read: set[str] = {"forward", "__call__"}
        self._write_only: set[str] = set()
        # Every name in any code, PyTorch's too; and the values that wait for theirs.
        self._named = set(self.read)
        self._unnamed: dict[str, list[tuple[Any, Origin]]] = defaultdict(list)
        self._reflects = False
        self._seen: dict[int, tuple[Any, Origin]] = {}
        self._waiting: deque[tuple[Any, Origin]] = deque()
        self._namespaces = Namespaces(self.snapshot)
        # The ids of the functions and closure cells that are in the snapshot.
        self._watched: set[int] = set()
        self._is_open: Callable[[type], bool] = cache(c_objects.is_open)
        self._by_code: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self._entered: set[CodeType] = set()
        self._models_code: set[CodeType] = set()
        self._caches: list[tuple[Any, int, Origin]] = []
        self.watch(model, Origin("", ""))
        self.watch(Tensor, Origin("", ""))

    def watch(self, value: Any, origin: Origin) -> None:
        """Add `value`, and all that can be reached from it."""
        self._waiting.append((value, origin))
        self._drain()

    def enter(self, code: CodeType, scope: dict[str, Any], references: References) -> None:
        """Watch what a function names, before it runs. `scope` holds its globals."""
        module_name = str(scope.get("__name__"))
        self._entered.add(code)
        # A dataclass's or a named tuple's methods have no file to be known by.
        is_generated = code.co_filename == "<string>" and (
            in_library(module_name) or module_name.startswith(_GENERATING)
        )
        is_the_models = not (is_generated or sites.is_library(code))
        if is_the_models:
            self._models_code.add(code)
            self.read |= references.read
            self._write_only |= references.write_only
        if is_the_models or (
            module_name.startswith(_LAYERS) and module_name != nn.Module.__module__
        ):
            self._waiting.extend(self._namespaces.of_function(scope, references))
        for function in self._by_code.get(code, ()):
            self._watch_function(function)
        self._learn_names(references.names | references.keywords)
        if references.reflects and not module_name.startswith("torch."):
            self._reflect()
        self._drain()

    def watch_everything(self) -> None:
        """Watch every attribute, for a run whose code is not passed to `enter`."""
        self._reflect()
        self._drain()

    def restore(self, is_ours: Callable[[Change], bool] = lambda _: True) -> None:
        """Undo the changes since each thing was first watched."""
        for change in filter(is_ours, self.snapshot.changes(is_)):
            change.undo()

    def finish(self) -> None:
        """Watch what only exists after the run: modules that it imported, and cached results."""
        self._waiting.extend(self._namespaces.of_imports())
        for cached, _, origin in self._caches:  # which grows meanwhile
            held = c_objects.cached_values(cached)
            self.snapshot.add_condition(partial(_still_holds, cached, held))
            self.watch(tuple(held), origin)
        self._drain()

    def unguarded_code(self) -> CodeType | None:
        """Code of the model's that ran, though the walk did not lead to it."""
        reached = (code for code in self._by_code if code in self._entered)
        known = {inner for code in reached for inner in nested_code(code)}
        return next(iter(self._models_code - known), None)

    def drop_write_only(self) -> list[Origin]:
        """Stop watching counters and logs outside the model that its code never reads.

        They count how often the Python really ran, and cannot change a result. One that
        collects tensors is different: its owner wants them. Those are kept, and returned.
        """
        names = self._write_only - self.read
        names -= {
            origin.root
            for key, (value, origin) in self._seen.items()
            if self.routes[key] > 1 and isinstance(value, _CONTAINERS)
        }
        collectors = self.snapshot.collectors(names)
        names -= {origin.root for origin in collectors}
        self.snapshot.forget(names)
        self.opaque = [(origin, what) for origin, what in self.opaque if origin.root not in names]
        return collectors

    def filled_caches(self) -> list[Any]:
        """The `functools` caches that have gained an entry. They cannot be restored."""
        return [x for x, misses, _ in self._caches if x.cache_info().misses != misses]

    def clear_caches_of_fake_tensors(self) -> None:
        for cached in self.filled_caches():
            if any(map(private.is_fake, trees.tensors_in(c_objects.cached_values(cached)))):
                cached.cache_clear()

    # Names

    def _learn_names(self, names: frozenset[str]) -> None:
        new = names - self._named
        self._named |= new
        for name in new:
            self._waiting.extend(self._unnamed.pop(name, ()))
        self._waiting.extend(self._namespaces.of_held(new))

    def _reflect(self) -> None:
        """Watch the attributes that no code has named, since any may now be read."""
        if not self._reflects:
            self._reflects = True
            while self._unnamed:
                self._waiting.extend(self._unnamed.popitem()[1])
            self._waiting.extend(self._namespaces.of_held(None))

    def _once_named(self, value: Any, origin: Origin) -> Reached:
        """Yield an attribute if some code names it, or else keep it until some code does."""
        if self._reflects or origin.attribute in self._named:
            yield value, origin
        elif type(value) not in trees.LITERALS:
            self._unnamed[origin.attribute].append((value, origin))

    # Objects

    def _drain(self) -> None:
        while self._waiting:
            value, origin = self._waiting.popleft()
            if type(value) in trees.LITERALS or value is MISSING:
                continue
            self.routes[id(value)] += 1
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = value, origin
            if self.snapshot.size > _MAX_VALUES:
                self.opaque.append((origin, "more Python state than is worth guarding"))
                self._waiting.clear()
            else:
                self._waiting.extend(self._visit(value, origin))

    def _visit(self, value: Any, origin: Origin) -> Reached:
        """Add one object to the snapshot, and yield the objects that it holds."""
        kind = type(value)
        if kind in (dict, list, tuple, set):
            yield from self._visit_items(value, origin)
        elif issubclass(kind, type):
            yield from self._visit_class(value)
        elif issubclass(kind, ModuleType):
            yield from self._namespaces.hold(value, self._named, self._reflects)
        elif kind is FunctionType:
            self.functions.append((value, origin))
            self._by_code[value.__code__].append(value)
            if value.__code__ in self._entered:
                self._watch_function(value)
            yield from self._visit_attributes(value, origin, always={"__wrapped__"})
        elif issubclass(kind, BuiltinFunctionType):
            self.builtins.append(value)
            if value.__module__ is None:  # a bound method
                yield value.__self__, origin
        elif issubclass(kind, Tensor):
            self.tensors[id(value)] = value, origin
            yield from self._visit_attributes(value, origin)
        elif issubclass(kind, logging.Logger):
            self.snapshot.add_condition(value.getEffectiveLevel)
            yield kind, origin
        elif issubclass(kind, weakref.ref):
            self.snapshot.add_condition(value)
            yield value(), origin
        elif not c_objects.is_stateless(value):
            yield from self._visit_object(value, origin)

    def _visit_class(self, kind: type) -> Reached:
        """Watch a class. Of a library's, only those that users patch, and only their code."""
        name, is_library = kind.__name__, in_library(kind.__module__)
        if not is_library or issubclass(kind, nn.Module | Tensor | logging.Logger):
            if is_library:
                self.snapshot.add_library_class(kind)
            else:
                self.snapshot.add_container(kind, Origin(name, name), has_attributes=True)
            for key, member in entries(kind).items():
                origin = Origin(f"{name}.{key}", key, key)
                if key.startswith("__") and isinstance(member, _CODE):  # Python calls it by itself
                    yield member, origin
                elif not is_library or isinstance(member, (*_CODE, c_objects.CACHE)):
                    yield from self._once_named(member, origin)
        yield from ((base, Origin("", "")) for base in (*kind.__bases__, type(kind)))

    def _visit_object(self, value: Any, origin: Origin) -> Reached:
        kind = type(value)
        if issubclass(kind, c_objects.GENERATORS):
            self.generators.append(origin)
        if kind not in weakref.ProxyTypes and (accessor := c_objects.accessor_for(value)):
            self.containers.append(origin)
            yield self.snapshot.add_variable(accessor.read, accessor.write, origin), origin
            return
        wrapper = next((base for base in kind.__mro__ if base in _WRAPPERS), None)
        if wrapper is None and not self._is_open(kind):
            self.opaque.append((origin, _described(value)))
            return
        for name in _WRAPPERS[wrapper] if wrapper else ():
            yield getattr(value, name), origin
        if kind is c_objects.CACHE:
            self._caches.append((value, value.cache_info().misses, origin))
            yield tuple(c_objects.cached_values(value)), origin
        yield from self._visit_items(value, origin)
        yield from self._visit_slots(value, origin)
        if kind not in (MethodType, MethodWrapperType):  # their `__dict__` is the function's
            is_lazy = issubclass(kind, nn.Module)
            yield from self._visit_attributes(value, origin, _OF_EVERY_MODULE if is_lazy else None)

    def _visit_items(self, value: Any, origin: Origin) -> Reached:
        if isinstance(value, MappingProxyType):
            yield c_objects.proxied(value), origin
        if isinstance(value, c_objects.FROZENDICT):
            yield tuple(c_objects.FROZENDICT.items(value)), origin
        if isinstance(value, _CONTAINERS):
            self.snapshot.add_container(value, origin)
            self.containers.append(origin)
        if isinstance(value, dict):
            for key, item in entries(value).items():
                yield key, origin
                if type(item) not in trees.LITERALS:
                    yield item, origin.item(key)
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            for index, item in enumerate(list(value)):
                if type(item) not in trees.LITERALS:
                    yield item, origin.item(index)

    def _visit_slots(self, value: Any, origin: Origin) -> Reached:
        slotted = (kind for kind in type(value).__mro__ if vars(kind).get("__slots__"))
        for name, slot in (item for kind in slotted for item in vars(kind).items()):
            if isinstance(slot, MemberDescriptorType):
                read, write = partial(_read_slot, slot, value), partial(_write_slot, slot, value)
                place = origin.attribute_of(name)
                yield self.snapshot.add_variable(read, write, place), place

    def _visit_attributes(
        self, value: Any, origin: Origin, always: frozenset[str] | set[str] | None = frozenset()
    ) -> Reached:
        """Watch the attributes in `always` (None for all) now, and the others once named."""
        kind = type(value)
        yield kind, origin
        attributes = c_objects.attributes_of(value)
        if attributes is None:
            return
        if kind is not FunctionType and not issubclass(kind, Tensor):  # both can be assigned
            self.snapshot.add_condition(partial(type, value))
            self.snapshot.add_condition(partial(c_objects.attributes_of, value))
        if not attributes:
            self.snapshot.add_empty([attributes], origin)
            return
        self.snapshot.add_container(attributes, origin, has_attributes=True)
        members = entries(attributes)
        if issubclass(kind, nn.Module):
            empty = [name for name in _TABLES_OF_MODULES if _is_empty_table(members.get(name))]
            self.snapshot.add_empty(map(members.pop, empty), origin)
        for name, item in members.items():
            if name in _MEMBER_TABLES and isinstance(value, nn.Module):
                if isinstance(item, dict):
                    self.snapshot.add_container(item, origin, has_attributes=True)
                yield from ((member, origin.attribute_of(key)) for key, member in item.items())
            elif type(item) in trees.LITERALS:
                continue
            elif always is None or name in always:
                yield item, origin.attribute_of(str(name))
            else:
                yield from self._once_named(item, origin.attribute_of(str(name)))

    def _watch_function(self, function: FunctionType) -> None:
        """Watch the code, the defaults and the closure of a function that runs."""
        if id(function) in self._watched:
            return
        self._watched.add(id(function))
        origin = Origin(function.__name__, function.__name__)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self.snapshot.add_condition(partial(getattr, function, name))
            self._waiting.append((getattr(function, name), origin))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if id(cell) not in self._watched:
                self._watched.add(id(cell))
                read = partial(c_objects.cell_contents, cell)
                write: Callable[[Any], None] = partial(setattr, cell, "cell_contents")
                value = self.snapshot.add_variable(read, write, Origin.variable(name))
                self._waiting.append((value, Origin.variable(name)))


def _is_empty_table(value: Any) -> bool:
    return type(value) in (dict, OrderedDict, set) and not value


def _described(value: Any) -> str:
    if isinstance(value, torch.jit.ScriptFunction):
        return "a TorchScript function"
    return "an iterator" if isinstance(value, Iterator) else f"a {type(value).__name__}"


def _still_holds(cached: Any, values: list[Any]) -> bool:
    return set(map(id, c_objects.cached_values(cached))).issuperset(map(id, values))


def _read_slot(slot: MemberDescriptorType, owner: Any) -> Any:
    with suppress(AttributeError):
        return slot.__get__(owner)
    return MISSING


def _write_slot(slot: MemberDescriptorType, owner: Any, value: Any) -> None:
    if value is MISSING:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, value)
