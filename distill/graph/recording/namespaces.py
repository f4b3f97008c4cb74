"""The globals that a model's code reads: its own module's, and those of modules that it names."""

import os
import sys
from collections.abc import Iterator, Set
from functools import partial
from types import ModuleType
from typing import Any

from distill.graph.recording.references import References
from distill.graph.recording.snapshot import MISSING, Origin, Snapshot

Reached = Iterator[tuple[Any, Origin]]

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}


def in_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _set_variable(scope: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        del scope[name]
    else:
        scope[name] = value


class Namespaces:
    """Adds globals to a snapshot one by one, since the others in a module may change freely.

    Its methods give the values of the variables that they add.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._watched: set[tuple[int, str]] = set()
        self._imports: list[tuple[str, str, References]] = []
        # The Python modules that are held as values, so that any code may read from them.
        self._held: list[ModuleType] = []

    def of_function(self, scope: dict[str, Any], used: References) -> Reached:
        """Watch the globals and imports that a function names. `scope` holds its globals."""
        for name in used.globals:
            yield from self._follow(self._watch(scope, name, name), Origin.variable(name), used)
        imports = [(name, str(scope.get("__name__")), used) for name in used.imports]
        self._imports += imports
        for statement in imports:
            yield from self._of_import(*statement)

    def of_imports(self) -> Reached:
        """Watch the imports again after a run, which may have loaded their modules."""
        for statement in self._imports:
            yield from self._of_import(*statement)

    def hold(self, module: ModuleType, names: Set[str], reflects: bool) -> Reached:
        """Watch the named members of a module that is held as a value."""
        self._held.append(module)
        yield from self._named_members(module, names | {"__getattr__"})
        yield from self._every_member(module) if reflects else ()

    def of_held(self, names: Set[str] | None) -> Reached:
        """Watch these names in every held module. None stands for all names."""
        for module in self._held:
            yield from (
                self._every_member(module) if names is None else self._named_members(module, names)
            )

    def _watch(self, scope: dict[str, Any], name: str, path: str) -> Any:
        """Watch one variable. Returns its value, or `MISSING` if it has none."""
        if (id(scope), name) not in self._watched:
            self._watched.add((id(scope), name))
            read, write = partial(scope.get, name, MISSING), partial(_set_variable, scope, name)
            self._snapshot.add_variable(read, write, Origin(path, name, name))
        return scope.get(name, MISSING)

    def _members(self, module: ModuleType, names: Set[str]) -> Reached:
        for name in vars(module).keys() & names:
            path = f"{module.__name__}.{name}"
            yield self._watch(vars(module), name, path), Origin(path, name, name)

    def _named_members(self, module: ModuleType, names: Set[str]) -> Reached:
        """Watch some members, less imported libraries, which would lead to all that is loaded."""
        for value, origin in self._members(module, names):
            is_import = isinstance(value, ModuleType) and in_library(value.__name__)
            if not is_import or value.__name__.startswith(f"{module.__name__}."):
                yield value, origin

    def _every_member(self, module: ModuleType) -> Reached:
        if not in_library(module.__name__):
            self._snapshot.add_condition(vars(module).__len__)
            members = self._members(module, {x for x in vars(module) if not x.startswith("__")})
            yield from (item for item in members if not isinstance(item[0], ModuleType))

    def _follow(self, value: Any, origin: Origin, used: References) -> Reached:
        """Yield a global's value; or, of a module that is not handed on, the members named."""
        reached, followed = [(value, origin)], set()
        for value, origin in reached:
            is_module = issubclass(type(value), ModuleType)
            is_handed_on = origin.attribute in used.handed_on or "__dict__" in used.read
            if not is_module or (is_handed_on and not in_library(value.__name__)):
                yield value, origin
            elif id(value) not in followed:
                followed.add(id(value))
                reached += self._members(value, used.names)
                if not in_library(value.__name__):  # it may give its members on demand
                    reached += self._members(value, {"__getattr__"})
                    yield type(value), origin
                elif value is os and "getenv" in used.names:
                    reached += self._members(os, {"environ"})

    def _of_import(self, name: str, importer: str, used: References) -> Reached:
        """Each loaded module that an absolute or a relative import of `name` could mean."""
        parts = importer.split(".")
        packages = (".".join(parts[:depth]) for depth in range(len(parts) + 1))
        for full in {name.partition(".")[0], *(f"{x}.{name}".strip(".") for x in packages)}:
            if full in sys.modules:
                yield from self._follow(sys.modules[full], Origin(full, name, full), used)
