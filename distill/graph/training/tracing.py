"""Trace one real step below autograd, and then undo it."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill import trees
from distill.arguments import Arguments
from distill.errors import InputError, Unsupported
from distill.graph import flops, hooks, modes, operators, private, sites
from distill.graph.model import Model
from distill.graph.ops import recurrent
from distill.graph.recording.record import distinct_tensors
from distill.graph.recording.state import ReachableState
from distill.graph.recording.tracker import is_ordinary
from distill.graph.running import guards
from distill.graph.training import updates
from distill.graph.training.assumptions import Assumptions, plain_attributes
from distill.graph.training.step import READ, Allocation, Kernel, TracedTensor, TrainingGraph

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


def require_traceable(model: Model, arguments: Arguments) -> None:
    """Refuse a model whose Python does more than its ops show."""
    with model.running_mode():
        is_known = guards.input_spec(arguments) == guards.input_spec(model.example)
        if is_known and model.program.obstacle is None and model.program.holds():
            return
        obstacle = model.record(arguments, for_graph=True, equals_fused_path=False).obstacle
    if obstacle is not None:
        raise Unsupported(f"No training graph can stand for {model.role}, because {obstacle}.")


class _KernelInfo(NamedTuple):
    """What the tracer needs to know about a kernel."""

    name: str
    counts_flops: Callable[..., int] | None
    moves_bytes: bool


@cache
def _kernel_info(func: Any) -> _KernelInfo:
    name = READ if func is Tensor.tolist else str(func)
    is_view = getattr(func, "is_view", False) or "_unsafe_view" in name
    formula = flops.new_flop_counter().flop_registry.get(getattr(func, "overloadpacket", None))
    return _KernelInfo(name, formula, not is_view)


class _KernelTracer(private.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that notes each kernel. It holds tensors weakly, to see them freed."""

    def __init__(self, known: Mapping[int, tuple[str, str]]) -> None:
        """`known` has the kind and name of tensors, by their ids."""
        super().__init__()
        self.ops: list[Kernel] = []
        self.slots: list[TracedTensor] = []
        self.storages: list[Allocation] = []
        self.held: dict[TracedTensor, Tensor] = {}
        self.scopes: list[tuple[str, str]] = [("losses", "")]
        self.phase, self.is_over = "forward", False
        # Autograd's number for a forward op -> its place, and whether an input reaches it.
        self.nodes: dict[int | None, tuple[Place, bool]] = {}
        self.node_of: dict[Kernel, int | None] = {}
        self._known, self._varying = known, set[TracedTensor]()
        # By the id of each tensor and storage that is still there, with what forgets it.
        self._tensors: dict[int, tuple[TracedTensor, Any]] = {}
        self._memories: dict[int, tuple[int, Any]] = {}

    def _freed(self, key: int, _: Any) -> None:
        memory = self.storages[self._memories.pop(key)[0]]
        if not self.is_over and memory.first is not None:
            memory.last = max(len(self.ops) - 1, memory.first)

    def _follow(self, tensor: Tensor, slot: TracedTensor) -> None:
        self._tensors[id(tensor)] = (
            slot,
            weakref.ref(tensor, partial(self._tensors.pop, id(tensor))),
        )

    def bind(self, tensor: Tensor, kind: str = "value", name: str = "") -> TracedTensor:
        if not is_ordinary(tensor):
            raise Unsupported("A training graph has no sparse, nested or sharded tensors.")
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._memories:
            self._memories[key] = (
                len(self.storages),
                weakref.ref(storage, partial(self._freed, key)),
            )
            self.storages.append(
                Allocation(storage.nbytes(), len(self.ops) if kind == "value" else None)
            )
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, self._memories[key][0]
        self.slots.append(slot := TracedTensor(len(self.slots), *layout, kind, name))
        self._follow(tensor, slot)
        if kind == "input":
            self._varying.add(slot)
        return slot

    def slot(self, tensor: Tensor) -> TracedTensor:
        if id(tensor) not in self._tensors:
            self.held[self.bind(tensor, *self._known.get(id(tensor), ("constant", "")))] = tensor
        return self._tensors[id(tensor)][0]

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A copy, whose ops are noted as ops on `tensor`."""
        copy, slot = tensor.detach().clone(), self.slot(tensor)
        self._follow(copy, slot)
        storage = copy.untyped_storage()
        self._memories[id(storage)] = (
            slot.storage,
            weakref.ref(storage, partial(self._freed, id(storage))),
        )
        return copy

    def _slots(self, argument: Any, read: list[TracedTensor]) -> Any:
        if isinstance(argument, Tensor):
            read.append(self.slot(argument))
            return read[-1]
        return (
            type(argument)(self._slots(x, read) for x in argument)
            if type(argument) in (tuple, list)
            else argument
        )

    def _place(self) -> tuple[Place, int | None]:
        node = private.current_autograd_node()
        number = None if node is None else private.autograd_node_number(node)
        if self.phase == "backward":
            return self.nodes.get(number, (("losses", "", ""), True))[0], number
        source = sites.source_location(sites.current_site(None)) if self.phase == "forward" else ""
        return (*self.scopes[-1], source), number

    def note(self, func: Any, args: Any, kwargs: Any) -> Any:
        info, read = _kernel_info(func), list[TracedTensor]()
        slots = self._slots(args, read), {key: self._slots(x, read) for key, x in kwargs.items()}
        (place, node), result = self._place(), func(*args, **kwargs)
        outputs = [self.bind(tensor) for _, tensor in operators.results_of(result)]
        op = Kernel(info.name, self.phase, *place, *slots, read, outputs, target=func)
        if info.counts_flops is not None:
            op.flops = int(info.counts_flops(*args, **kwargs, out_val=result))
        if info.moves_bytes:
            op.bytes = sum(slot.bytes for slot in (*read, *outputs))
        op.expected = None if op.outputs else result
        varies = not self._varying.isdisjoint(op.inputs)
        self._varying.update(op.outputs if varies else ())
        if self.phase == "forward":
            self.nodes.setdefault(private.last_autograd_node_number(), (place, varies))
        self.node_of[op] = node
        self.ops.append(op)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _kernel_info(func).name.startswith(("profiler.", "prim.")):
            return func(*args, **kwargs)
        if func in _JOINT and args[-1][0] and any(args[-1][1:]):
            masks = [True, False, False], [False, *args[-1][1:]]
            first, second = (self.__torch_dispatch__(func, types, (*args[:-1], x)) for x in masks)
            return first[0], *second[1:]
        if func is _aten.lift_fresh.default:  # the step may go on to write to its literal
            func = _aten.lift_fresh_copy.default
        return self.note(func, args, kwargs)


class _PythonReads(TorchFunctionMode):
    """A function mode that notes the values that Python or a wrapper reads without any op."""

    def __init__(self, tracer: _KernelTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operators.raw_name(func)
        is_packed = name in recurrent.RNN_KERNELS and not isinstance(args[3], bool)
        if name == "tolist" or is_packed or name.endswith(("_packed_sequence", "_padded_sequence")):
            read = args[name != "tolist"]
            if isinstance(read, Tensor):
                self._tracer.note(Tensor.tolist, (read,), {})
        return func(*args, **(kwargs or {}))


def _find_weight_gradients(tracer: _KernelTracer) -> None:
    """Mark each backward op as a weight gradient, unless it leads on to another layer's."""
    # For each tensor: the layers whose ops read it, and "on" if a backward op does.
    onward: dict[TracedTensor, set[Any]] = defaultdict(set)
    for op in (op for op in reversed(tracer.ops) if op.phase == "backward"):
        node = tracer.node_of[op]
        if all(onward[slot] <= {node} for slot in op.outputs):
            op.phase = "weight_gradient"
        # The sum of a tied weight's gradients runs under whichever layer came last.
        is_sum = op.name.startswith(("aten.add.", "aten.add_."))
        is_layer = tracer.nodes.get(node, (None, True))[1] and not is_sum
        for slot in op.inputs:
            if op.phase == "backward":
                onward[slot].add("on")
            elif is_layer:
                onward[slot].add(node)


def _undo_on_exit(stack: ExitStack, trained: nn.Module) -> None:
    """Set up the modes of a traced step, and make `stack` undo all that the step changes."""
    stack.enter_context(modes.preserved_random_state())
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    if gc.isenabled():  # it would walk all the ops so far, again and again
        gc.disable()
        stack.callback(gc.enable)
    state = ReachableState(trained)
    state.watch_everything()
    stack.callback(state.restore)
    for buffer in trained.buffers():
        stack.callback(buffer.data.copy_, buffer.detach().clone())


def _unfuse_rnns(stack: ExitStack, models: Sequence[nn.Module]) -> None:
    """Turn off fused RNN kernels, which have no FLOP count and hide their weights' gradients."""
    if any(isinstance(module, nn.RNNBase) for model in models for module in model.modules()):
        backend: Any
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False


def trace(
    loss_of: Callable[..., Tensor],
    arguments: Arguments,
    trained: nn.Module,
    models: Mapping[str, tuple[str, nn.Module]],
    optimizer: str | torch.optim.Optimizer,
) -> TrainingGraph:
    """Trace one step of `loss_of(*arguments)` and `optimizer`, and undo it.

    `trained` has all that trains. `models` has each model by its title, with its prefix.
    """
    if reason := guards.why_unguardable(arguments):
        raise Unsupported(f"No training graph can be made, because {reason}.")
    known: dict[int, tuple[str, str]] = {}
    for prefix, model in reversed(list(models.values())):
        known |= {id(x): ("parameter", prefix + name) for name, x in model.named_parameters()}
        known |= {id(x): ("buffer", prefix + name) for name, x in model.named_buffers()}
    optimizer = updates.checked_optimizer(optimizer, list(trained.parameters()))
    modules, attributes = [model for _, model in models.values()], plain_attributes(trained)
    steps = list(updates.states(optimizer))
    for weight, state, _ in steps:
        name = known.get(id(weight), ("", ""))[1]
        known |= {id(x): ("state", f"{name}/{key}") for key, x in state.items()}
    tracer = _KernelTracer(known)
    cloned = trees.copy_tensors(arguments, lambda x: x.detach().clone())
    inputs = [tracer.bind(tensor, "input") for tensor in distinct_tensors(cloned)]
    with ExitStack() as stack:
        _undo_on_exit(stack, trained)
        _unfuse_rnns(stack, modules)
        with ExitStack() as scoped:
            _follow_modules(scoped, tracer, models)
            with _PythonReads(tracer), tracer:
                loss = loss_of(*cloned[0], **cloned[1])
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad or not steps:
            raise InputError("The loss must be one number that depends on a parameter that trains.")
        tracer.phase, result = "backward", tracer.slot(loss)
        with tracer:
            gradients = torch.autograd.grad(loss, [step[0] for step in steps], allow_unused=True)
        changes = dict(plain_attributes(trained).items() - attributes.items())
        tracer.phase, unreached, states = "update", list[str](), {}
        for (weight, state, update), gradient in zip(steps, gradients, strict=True):
            name = known.get(id(weight), ("", ""))[1]
            if gradient is None:
                unreached.append(name)
                continue
            tracer.scopes, states[weight] = [("optimizer", name)], state
            copies = trees.map_tensors(tracer.stand_in, (weight, state))
            with torch.no_grad(), tracer:
                update(copies[0], gradient, copies[1])
        tracer.is_over = True
    _find_weight_gradients(tracer)
    return TrainingGraph(
        ops=tracer.ops,
        tensors=tracer.slots,
        storages=tracer.storages,
        inputs=inputs,
        loss=result,
        held=tracer.held,
        unreached=unreached,
        _signature=guards.input_spec(arguments, strides=False),
        _assumptions=Assumptions(modules, trained, optimizer, changes, states),
        _trace_again=partial(trace, loss_of, trained=trained, models=models, optimizer=optimizer),
    )


def _follow_modules(
    stack: ExitStack, tracer: _KernelTracer, models: Mapping[str, tuple[str, nn.Module]]
) -> None:
    """Keep `tracer.scopes` up to date. A shared module counts for the model that is running."""

    def enter(names: Mapping[str, str], is_root: bool, _: Any) -> None:
        if is_root:  # a teacher that was stopped early has left its modules open
            del tracer.scopes[1:]
        running = tracer.scopes[-1][0]
        title = running if running in names and not is_root else next(iter(names))
        tracer.scopes.append((title, names[title]))

    def leave(_: Any) -> None:
        tracer.scopes.pop()

    scopes: dict[nn.Module, dict[str, str]] = {}
    for title, (prefix, model) in models.items():
        for name, module in model.named_modules():
            scopes.setdefault(module, {})[title] = (prefix + name).rstrip("._")
    roots = [model for _, model in models.values()]
    for module, names in scopes.items():
        hooks.before_call(stack, module, partial(enter, names, module in roots))
        hooks.after_call(stack, module, leave, always=True)
