"""Trace one real step below autograd, and then undo it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from distill.errors import InputError, Unsupported
from distill.graph import guards, hooks, modes, operators, recurrent, sites, trees
from distill.graph.arguments import Arguments
from distill.graph.model import Model
from distill.graph.record import distinct_tensors
from distill.graph.state import State
from distill.graph.tracker import is_ordinary
from distill.graph.training import updates
from distill.graph.training.step import READ, Kernel, Memory, Slot, TrainingGraph

_aten = torch.ops.aten
# Each gives the gradients of its input and of its weights at once, as its last argument asks.
_JOINT = {
    _aten.convolution_backward.default,
    _aten.native_batch_norm_backward.default,
    _aten.native_layer_norm_backward.default,
    _aten.native_group_norm_backward.default,
}
# A model, a module in it, and a line of its code.
Place = tuple[str, str, str]


def require_steady(model: Model, arguments: Arguments) -> None:
    """Refuse a model whose Python does more than its ops show."""
    with modes.frozen(model.module) if model.frozen else ExitStack():
        obstacle = model.record(arguments, for_graph=True).obstacle
    if obstacle is not None and "nested tensors" not in obstacle:
        raise Unsupported(f"No training graph can stand for {model.role}, because {obstacle}.")


class _Tracer(TorchDispatchMode):
    """Holds the step's tensors weakly, and so sees when PyTorch frees each."""

    def __init__(self, known: Mapping[int, tuple[str, str]]) -> None:
        """`known` has the kind and name of tensors, by their ids."""
        super().__init__()
        self.ops: list[Kernel] = []
        self.slots: list[Slot] = []
        self.storages: list[Memory] = []
        self.held: dict[Slot, Tensor] = {}
        self.scopes: list[tuple[str, str]] = [("losses", "")]
        self.phase, self.is_over = "forward", False
        # Autograd's number for a forward op -> its place, and whether an input reaches it.
        self.nodes: dict[int | None, tuple[Place, bool]] = {}
        self.node_of: dict[Kernel, int | None] = {}
        self._known, self._varying = known, set[Slot]()
        self._tensors, self._memories = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def _freed(self, memory: Memory) -> None:
        if not self.is_over and memory.first is not None:
            memory.last = max(len(self.ops) - 1, memory.first)

    def bind(self, tensor: Tensor, kind: str = "value", name: str = "") -> Slot:
        if not is_ordinary(tensor):
            raise Unsupported("A training graph has no sparse, nested or sharded tensors.")
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = len(self.storages)
            self.storages.append(
                Memory(storage.nbytes(), len(self.ops) if kind == "value" else None)
            )
            weakref.finalize(storage, self._freed, self.storages[-1]).atexit = False
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, self._memories[storage]
        self.slots.append(slot := Slot(len(self.slots), *layout, kind, name))
        self._tensors[tensor] = slot
        self._varying.update([slot] * (kind == "input"))
        return slot

    def slot(self, tensor: Tensor) -> Slot:
        if tensor not in self._tensors:
            self.held[self.bind(tensor, *self._known.get(id(tensor), ("constant", "")))] = tensor
        found: Slot = self._tensors[tensor]
        return found

    def stand_in(self, copy: Tensor, tensor: Tensor) -> Tensor:
        """Ops on `copy` are noted as ops on `tensor`."""
        self._tensors[copy] = slot = self.slot(tensor)
        self._memories[copy.untyped_storage()] = slot.storage
        return copy

    def _place(self) -> tuple[Place, int | None]:
        node = torch._C._current_autograd_node()
        number = None if node is None else node._sequence_nr()
        if self.phase == "backward":
            return self.nodes.get(number, (("losses", "", ""), True))[0], number
        source = sites.where(sites.current_site(None)) if self.phase == "forward" else ""
        return (*self.scopes[-1], source), number

    def note(self, func: Any, name: str, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        slots = trees.abstract(
            lambda x: self.slot(x) if isinstance(x, Tensor) else x, (args, kwargs), 0
        )
        (place, node), result = self._place(), run()
        op = Kernel(name, self.phase, *place, slots[0], slots[1], [], target=func)
        op.outputs = [self.bind(tensor) for _, tensor in operators.results_of(result)]
        if formula := flop_registry.get(getattr(func, "overloadpacket", None)):
            op.flops = int(formula(*args, **kwargs, out_val=result))
        if not getattr(func, "is_view", False) and "_unsafe_view" not in name:
            op.bytes = sum(slot.bytes for slot in (*op.inputs, *op.outputs))
        op.expected = None if op.outputs else result
        varies = not self._varying.isdisjoint(op.inputs)
        self._varying.update(op.outputs if varies else ())
        if self.phase == "forward":
            self.nodes.setdefault(torch.autograd._get_sequence_nr() - 1, (place, varies))
        self.node_of[op] = node
        self.ops.append(op)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(func).startswith(("profiler.", "prim.")):
            return func(*args, **kwargs)
        if func in _JOINT and args[-1][0] and any(args[-1][1:]):
            masks = [True, False, False], [False, *args[-1][1:]]
            first, second = (self.__torch_dispatch__(func, types, (*args[:-1], x)) for x in masks)
            return first[0], *second[1:]
        if func is _aten.lift_fresh.default:  # the step may go on to write to its literal
            func = _aten.lift_fresh_copy.default
        return self.note(func, str(func), args, kwargs, partial(func, *args, **kwargs))


class _Readings(TorchFunctionMode):
    """Values that Python or a kernel's wrapper reads without any op."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operators.raw_name(func)
        is_packed = name in recurrent.KERNELS and not isinstance(args[3], bool)
        if name == "tolist" or is_packed or name.endswith(("_packed_sequence", "_padded_sequence")):
            read = args[name != "tolist"]
            if isinstance(read, Tensor):
                self._tracer.note(Tensor.tolist, READ, (read,), {}, read.tolist)
        return func(*args, **(kwargs or {}))


def _find_weight_gradients(tracer: _Tracer) -> None:
    """A backward op is one unless it leads to another layer's backward ops."""
    # For each tensor: the layers whose ops read it, and "on" if a backward op does.
    onward: dict[Slot, set[Any]] = defaultdict(set)
    for op in (op for op in reversed(tracer.ops) if op.phase == "backward"):
        node = tracer.node_of[op]
        if all(onward[slot] <= {node} for slot in op.outputs):
            op.phase = "weight_gradient"
        # The sum of a tied weight's gradients runs under whichever layer came last.
        is_sum = op.name.startswith(("aten.add.", "aten.add_."))
        is_layer = tracer.nodes.get(node, (None, True))[1] and not is_sum
        for slot in op.inputs:
            onward[slot].update(["on"] if op.phase == "backward" else [node] * is_layer)


def _undoing(stack: ExitStack, trained: nn.Module) -> None:
    stack.enter_context(modes.preserved_random_state())
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.callback(State(trained, ()).restore)
    for buffer in trained.buffers():
        stack.callback(buffer.data.copy_, buffer.detach().clone())
    if any(isinstance(module, nn.RNNBase) for module in trained.modules()):
        # Its fused kernel has no count of FLOPs, and hides its weights' gradients.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]


def trace(
    loss_of: Callable[..., Tensor],
    arguments: Arguments,
    trained: nn.Module,
    models: Mapping[str, tuple[str, nn.Module]],
    optimizer: Any,
) -> TrainingGraph:
    """`trained` has all that trains. `models` has each model by its title, with its prefix."""
    if reason := guards.unguardable(arguments):
        raise Unsupported(f"No training graph can be made, because {reason}.")
    known: dict[int, tuple[str, str]] = {}
    for prefix, model in reversed(list(models.values())):
        for kind, own in (
            ("parameter", model.named_parameters()),
            ("buffer", model.named_buffers()),
        ):
            known |= {id(tensor): (kind, prefix + name) for name, tensor in own}
    optimizer = updates.chosen(optimizer, [x for x in trained.parameters() if x.requires_grad])
    steps = [each for each in updates.states(optimizer) if each[0].requires_grad]
    for weight, state, _ in steps:
        known |= {
            id(x): ("state", f"{known.get(id(weight), ('', ''))[1]}/{key}")
            for key, x in state.items()
        }
    tracer, own = _Tracer(known), trees.copy_tensors(arguments, lambda x: x.detach().clone())
    inputs = [tracer.bind(tensor, "input") for tensor in distinct_tensors(own)]
    with ExitStack() as stack:
        _undoing(stack, trained)
        with ExitStack() as scoped:
            _follow_modules(scoped, tracer, models)
            with _Readings(tracer), tracer:
                loss = loss_of(*own[0], **own[1])
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad or not steps:
            raise InputError("The loss must be one number that depends on a parameter that trains.")
        tracer.phase, result = "backward", tracer.slot(loss)
        with tracer:
            gradients = torch.autograd.grad(loss, [each[0] for each in steps], allow_unused=True)
        tracer.phase, unreached = "update", list[str]()
        for (weight, state, update), gradient in zip(steps, gradients, strict=True):
            name = known.get(id(weight), ("", ""))[1]
            if gradient is None:
                unreached.append(name)
                continue
            tracer.scopes = [("optimizer", name)]
            copies = trees.map_tensors(
                lambda x: tracer.stand_in(x.detach().clone(), x), (weight, state)
            )
            with torch.no_grad(), tracer:
                update(copies[0], gradient, copies[1])
        tracer.is_over = True
    _find_weight_gradients(tracer)
    signature = guards.signature(arguments, strides=False)
    return TrainingGraph(
        tracer.ops, tracer.slots, tracer.storages, inputs, result, tracer.held, unreached, signature
    )


def _follow_modules(
    stack: ExitStack, tracer: _Tracer, models: Mapping[str, tuple[str, nn.Module]]
) -> None:
    """A module that two models share counts as that of whichever is running."""

    def enter(names: Mapping[str, str], is_root: bool, _: Any) -> None:
        if is_root:  # a teacher that was stopped early has left its modules open
            del tracer.scopes[1:]
        running = tracer.scopes[-1][0]
        title = running if running in names and not is_root else next(iter(names))
        tracer.scopes.append((title, names[title]))

    def leave(_: Any) -> None:
        tracer.scopes.pop()

    found: dict[nn.Module, dict[str, str]] = {}
    for title, (prefix, model) in models.items():
        for name, module in model.named_modules():
            found.setdefault(module, {})[title] = (prefix + name).rstrip("._")
    roots = [model for _, model in models.values()]
    for module, names in found.items():
        hooks.before_call(stack, module, partial(enter, names, module in roots))
        hooks.after_call(stack, module, leave, always=True)
