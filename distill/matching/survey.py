"""Find the variables of one model that are worth distilling, from its structure alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from distill.blocks import CONTAINERS, has_weights, is_block, series_of
from distill.graph import (
    RNN_KERNELS,
    Model,
    Variable,
    in_order_of_modules,
    may_skip_layers,
    same_name_in_siblings,
)
from distill.layout import ATTENTION, UNKNOWN
from distill.matching.endings import find_endings
from distill.matching.flow import Dataflow, data_of, depth_of, is_weighted

Family = Literal["image", "sequence", "vector"]
Kind = Literal["stage", "layer", "state", "memory"]
_MOST_STAGES = 4


@dataclass(frozen=True)
class VariableGroup:
    """Variables that follow each other in depth."""

    name: str
    family: Family
    kind: Kind
    variables: list[Variable]


def resolution(variable: Variable) -> tuple[int, ...]:
    """The sizes of a variable's positions, or of the grid that its tokens lie on."""
    return variable.layout.grid or tuple(variable.shape[a] for a in variable.layout.positions)


def family(variable: Variable) -> Family:
    """Whether a variable is like an image, a sequence or a vector."""
    layout = variable.layout
    if set(resolution(variable)) <= {1} and len(layout.positions) != 1:
        return "vector"
    is_image = "s" not in layout.axes and (layout.grid or len(layout.positions) > 1)
    return "image" if is_image else "sequence"


def _key(variable: Variable) -> str:
    return variable.call.key if variable.call else ""


def _module(variable: Variable) -> nn.Module | None:
    return variable.call.module if variable.call and variable.kind == "module" else None


def _inside(variable: Variable, keys: Iterable[str]) -> bool:
    return _key(variable).startswith(tuple(key + mark for key in keys for mark in "./"))


def _grouped(
    variables: Iterable[Variable], key: Callable[[Variable], object]
) -> list[list[Variable]]:
    groups: dict[object, list[Variable]] = defaultdict(list)
    for variable in variables:
        groups[key(variable)].append(variable)
    return list(groups.values())


class Survey:
    """One model's outputs, and its groups of stages, layers or loop states."""

    def __init__(self, model: Model) -> None:
        self.model, self._flow = model, Dataflow(model)
        self.endings = find_endings(self._flow)
        self.ending = next(iter(self.endings.values()), None)
        flow = self._flow
        ends = [self.ending.variable] if self.ending else flow.variables
        feeding = flow.feeding(variable.value for variable in ends if variable.value is not None)
        self._layers = [
            index
            for index, op in enumerate(flow.ops)
            if is_weighted(op) and not feeding.isdisjoint(op.results)
        ]
        head = self.ending.head if self.ending else None
        span = range(min(self._layers, default=0), flow.ops.index(head) if head else len(flow.ops))
        upstream = (
            self._as_a_loss_sees_it(variable)
            for variable in flow.variables
            if variable.value in feeding
        )
        known = [
            variable
            for variable in upstream
            if flow.time(variable) in span
            and len(variable.shape) > 1
            and _key(variable) != "output"
            if UNKNOWN not in variable.layout.axes and variable.layout.axes != ATTENTION
        ]
        # Not where the batch has been cut into windows or merged with another axis.
        batches = {
            variable.shape[variable.layout.axes.index("b")] for variable in known[:1] + known[-1:]
        }
        self._known = [
            variable
            for variable in known
            if variable.shape[variable.layout.axes.index("b")] in (*batches, -1)
        ]
        groups = self._images() + self._sequences() or self._vectors()
        self.groups = list(map(self._with_skipped_layers, groups))

    def _with_skipped_layers(self, group: VariableGroup) -> VariableGroup:
        """A run of repeated layers, with those that the example skipped and a batch may reach."""
        names, first = self.model.names, group.variables[0]
        series = series_of(_key(first))
        is_run = all(series_of(_key(x)) == series for x in group.variables)
        if group.kind != "layer" or series is None or not is_run:
            return group
        by_name = {x.name: x for x in group.variables}
        in_example = {call.key for call in names.program.calls}
        skipped = [
            name
            for name in same_name_in_siblings(first.name, names)
            if name.startswith(series) and names.key_of(name) not in in_example
        ]
        if not skipped or not may_skip_layers(names):
            return group
        by_name |= {name: replace(first, name=name) for name in skipped}
        order = in_order_of_modules(list(by_name), names)
        return replace(group, variables=[by_name[name] for name in order])

    def _as_a_loss_sees_it(self, variable: Variable) -> Variable:
        """The variable, or for a packed sequence's flat data, the whole sequence."""
        if variable.name.endswith("[data]") and variable.layout.padded is not None:
            return self.model.names.variable(variable.name.removesuffix("[data]")) or variable
        return variable

    def _firsts(self, wanted: Family) -> list[Variable]:
        """The first tensor that each module of a family returns."""
        outputs = [x for x in self._known if family(x) == wanted and _module(x) is not None]
        return [group[0] for group in _grouped(outputs, _key)]

    def blocks(self, wanted: Family) -> list[Variable]:
        """The outputs of the numbered blocks, at any level."""
        return [
            variable
            for variable in self._firsts(wanted)
            if is_block(_module(variable)) and series_of(_key(variable)) is not None
            if not Dataflow.is_stacked(variable)
        ]

    def _repeated(self, wanted: Family) -> list[list[Variable]]:
        """Runs of like blocks under one parent; the outermost, where they are nested."""
        groups = _grouped(self.blocks(wanted), lambda x: (series_of(_key(x)), type(_module(x))))
        names = self.model.names

        def repeats(group: list[Variable]) -> bool:
            parent = names.modules.get(_key(group[0]).rpartition(".")[0])
            if len(group) > 1 or not isinstance(parent, CONTAINERS):
                return len(group) > 1
            # The only member; or, of a list of one kind, the only one that the example reached.
            members = list(parent.children())
            ran = [x for x in members if names.has_run(names.keys[x])]
            return len(ran) == 1 and len(set(map(type, members))) == 1

        groups = [group for group in groups if repeats(group)]
        several = [_key(x) for group in groups if len(group) > 1 for x in group]
        wrappers = {_key(x[0]) for x in groups if len(x) == 1}
        wrappers = {key for key in wrappers if any(x.startswith(key + ".") for x in several)}
        members = [_key(x) for group in groups for x in group if _key(x) not in wrappers]
        return [x for x in groups if _key(x[0]) not in wrappers and not _inside(x[0], members)]

    def _stage_ends(self, wanted: Family) -> list[Variable]:
        """The last variable at each resolution.

        A block that strides often starts with one layer at the old resolution. So of the variables
        with at most one such layer after them, the one made by the outermost module is taken.
        """
        flow, ends = self._flow, []
        # A block's output stands for all that goes on inside it, unless that is further blocks.
        blocks = self.blocks("image") + self.blocks("sequence")
        keys = [_key(x) for x in blocks if not isinstance(_module(x), CONTAINERS)]
        closed = [key for key in keys if not any(x.startswith(key + ".") for x in keys)]
        results = [x for x in self._known if family(x) == wanted and x.kind != "input"]
        results = [x for x in results if not flow.only_moves(x) and not _inside(x, closed)]
        for stage in _grouped([x for x in results if not Dataflow.is_stacked(x)], resolution):
            alike = (x for x in self._known if resolution(x) == resolution(stage[0]))
            layers = sorted({flow.time(x) for x in alike}.intersection(self._layers))
            late = [x for x in stage if flow.time(x) >= max(layers[:-1], default=0)]
            closing = [x for x in late if flow.time(x) >= max(layers, default=0) or _module(x)]
            # A detector's last layers are its heads. What its backbone returns is worth more.
            closing = (closing or stage[-1:]) if self.ending else stage
            ends.append(min(closing, key=lambda x: (depth_of(x), -flow.time(x), x.kind)))
        return sorted(ends, key=flow.time)

    def _hidden(self, wanted: Family) -> list[Variable]:
        """What each layer but the first takes."""
        flow = self._flow
        taken = (flow.before_dropout(data_of(flow.ops[index])) for index in self._layers[1:])
        by_name = {x.name: x for x in taken if x is not None and UNKNOWN not in x.layout.axes}
        return [x for x in by_name.values() if len(x.shape) > 1 and family(x) == wanted]

    def _images(self) -> list[VariableGroup]:
        inputs = self.model.names.program.body.inputs
        if not any(x.dtype.is_floating_point or len(x.shape) > 3 for x in inputs):
            return []  # attention in a language model has four axes too
        stages = self._stage_ends("image")
        runs = [x for x in self._repeated("image") if len(set(map(resolution, x))) == 1]
        of_tokens = [run for run in runs if run[0].layout.grid]
        if len(of_tokens) == 1 or (len(stages) == 1 and runs):
            return [VariableGroup("", "image", "layer", max(of_tokens or runs, key=len))]
        if self.ending is None:  # a feature pyramid: all that the outermost modules return
            stages = [x for x in stages if depth_of(x) == min(map(depth_of, stages[1:] or stages))]
        kept = stages[-_MOST_STAGES:] if self.ending else stages
        return [VariableGroup("", "image", "stage", kept)] if kept else []

    def _states(self) -> list[Variable]:
        """Each step's state in the stock RNNs and in the cells of loops."""
        known = [x for x in self._known if "s" in x.layout.axes]
        stock = [x for x in known if x.call is not None and x.call.fused]
        # The last layer is the module's own output, which costs nothing to tap.
        for whole in (x for x in known if isinstance(_module(x), nn.RNNBase)):
            layers = [x for x in stock if _inside(x, [_key(whole)])]
            if layers and whole.name == _key(whole) + "[0]" and not Dataflow.is_stacked(whole):
                stock[stock.index(layers[-1])] = self._flow.joined(whole)
        if not stock and any(op.name in RNN_KERNELS for op in self._flow.ops):
            stock = self._flow.rejoined_states()
        looped = [x for x in known if Dataflow.is_stacked(x) and has_weights(_module(x))]
        cells = [x for x in looped if isinstance(_module(x), nn.RNNCellBase | nn.RNNBase)]
        outermost = [x for x in looped if not _inside(x, map(_key, looped))]
        if not cells and not any(module and module._modules for module in map(_module, outermost)):
            # A cell written out in the loop: its state is what the next trip reads.
            ops = [x for x in known if Dataflow.is_stacked(x) and x.kind == "op"]
            cells = [x for x in ops if len(x.shape) > 2 and self._flow.is_carried(x)]
        cells = cells or outermost
        return sorted({x.name: x for x in stock + cells}.values(), key=self._flow.time)

    def _sequences(self) -> list[VariableGroup]:
        runs = self._repeated("sequence")
        groups = [
            VariableGroup(series_of(_key(run[0])) or "", "sequence", "layer", run) for run in runs
        ]
        layer_keys = [_key(layer) for run in runs for layer in run]
        states = [state for state in self._states() if not _inside(state, layer_keys)]

        def loop(state: Variable) -> object:
            trips = state.shape[1] if Dataflow.is_stacked(state) else 0
            return state.origin, state.layout.backwards, trips

        for in_loop in _grouped(states, loop):
            name, cells = _key(in_loop[0]), _grouped(in_loop, lambda state: state.call)
            groups.append(VariableGroup(name, "sequence", "state", [parts[0] for parts in cells]))
            lstms = [parts for parts in cells if isinstance(_module(parts[0]), nn.LSTMCell)]
            if memories := [parts[1] for parts in lstms if len(parts) > 1]:
                groups.append(VariableGroup(name, "sequence", "memory", memories))
        if groups:
            return sorted(groups, key=lambda group: self._flow.time(group.variables[-1]))
        stages = self._stage_ends("sequence")
        layers = stages[-_MOST_STAGES:] if len(stages) > 1 else self._hidden("sequence") or stages
        return [VariableGroup("", "sequence", "layer", layers)] if layers else []

    def _vectors(self) -> list[VariableGroup]:
        runs: Sequence[list[Variable]] = self._repeated("vector") or [self._hidden("vector")]
        return [VariableGroup("", "vector", "layer", run) for run in runs if run]

    def candidates(self, group: VariableGroup) -> list[Variable]:
        """Every block that could stand in for one of `group`, in order of depth."""
        if group.kind != "stage":
            return group.variables
        blocks = [x for x in self.blocks(group.family) if not isinstance(_module(x), CONTAINERS)]
        by_value = {x.value: x for x in blocks + group.variables}
        return sorted(by_value.values(), key=self._flow.time)
