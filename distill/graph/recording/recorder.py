"""The function mode that turns one run of a model into ops and calls."""

import logging
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distill import trees
from distill.graph import operators, private, sites
from distill.graph.describe import describe_arguments, describe_value
from distill.graph.hooks import OUTPUT, first_input
from distill.graph.modes import Context, RandomState, autocast_state
from distill.graph.ops import attention, control, recurrent
from distill.graph.program import Body, CallSide, Guard, Mark, ModuleCall, Op, Value, values_in
from distill.graph.recording.python_tracer import PythonTracer
from distill.graph.recording.state import ReachableState
from distill.graph.recording.tracker import TensorTracker
from distill.graph.sizes import SizeTracer

log = logging.getLogger("distill")


def _names_its_ops(module: nn.Module) -> bool:
    """Whether a module's ops are variables. In a stock layer they would only repeat it."""
    is_stock = type(module).__module__.startswith("torch.nn.modules.")
    return not is_stock or bool(module._modules)


@dataclass(frozen=True)
class RecordOptions:
    """How to record a run."""

    # Without gradients, so that a custom autograd function is just its ops.
    frozen: bool
    # The model has control-flow ops.
    control_flow: bool = False
    # The program only has to give the same results, not leave the same attributes.
    for_graph: bool = False
    # The program must also equal `nn.TransformerEncoder`'s fused path, which zeroes padding.
    equals_fused_path: bool = True
    # Log each call.
    debug: bool = False
    # The calls whose real values to keep, by key.
    keep: Collection[tuple[str, CallSide]] = ()
    # Traces the sizes that Python reads from tensors.
    sizes: SizeTracer | None = None
    # Put each call's arguments into words.
    describes: bool = False
    # Takes each op and its arguments before it runs, and returns a function that takes the result.
    inspector: Callable[[Op, Sequence[Any]], Callable[[Any], None]] | None = None
    # Picks the calls whose results are not needed. All that comes of them is without values.
    leaves_out: Callable[[Any, Sequence[Any], dict[str, Any]], bool] | None = None


class Recorder(TorchFunctionMode):
    """A function mode that records ops and calls, while its `python_tracer` is installed too."""

    def __init__(
        self, model: nn.Module, state: ReachableState, root: FrameType, options: RecordOptions
    ) -> None:
        super().__init__()
        self.tracker = TensorTracker(model, state, self.note_obstacle)
        self.python_tracer = PythonTracer(state, self, follow_functions=not options.frozen)
        self._clock = count(1)
        self.loops = sites.LoopKinds()
        self.obstacle: str | None = None
        self.calls: list[ModuleCall] = []
        # The site of each tensor value that Python read.
        self.reads: list[tuple[ModuleCall, sites.Site]] = []
        self.kept: dict[tuple[ModuleCall, CallSide], Any] = {}
        self._open = [ModuleCall(OUTPUT, (), None, model)]
        self._state = state
        self._root = root
        self._frozen, self._debug, self._keep = options.frozen, options.debug, options.keep
        self._gradients = torch.is_grad_enabled()
        self._autocast = autocast_state()
        self._random = RandomState()
        self._speculating, self._leaves_out = False, options.leaves_out
        self._function: tuple[Op, dict[int, Tensor]] | None = None
        self._sizes, self._describes = options.sizes, options.describes
        self._inspector = options.inspector
        if self._sizes is not None:
            self._sizes.locate = self._running_site

    def _running_site(self) -> sites.Site | None:
        return None if self.python_tracer.paused else sites.current_site(self._root)

    def note_obstacle(self, what: str) -> None:
        """Note something that a replay would get wrong."""
        if self.obstacle is None:
            site = sites.current_site(self._root)
            self.obstacle = f"it {what} at {sites.source_location(site)}" if site else f"it {what}"

    def _abstract(self, value: Any) -> Any:
        return trees.abstract(
            lambda x: self.tracker.value(x) if isinstance(x, Tensor) else x, value
        )

    def _tick(self) -> int:
        return next(self._clock)

    @property
    def _scope(self) -> str:
        return self._open[-1].key if len(self._open) > 1 else ""

    def _in_words(self, name: str, args: Any, kwargs: Any) -> str:
        """A call's arguments in words, logged beforehand so that a failure leaves a trail."""
        text = describe_arguments(args, kwargs) if self._debug or self._describes else ""
        if self._debug:
            log.info("%s%s takes %s", "  " * len(self._open), name, text)
        return text

    # Modules

    def enter_module(self, key: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.python_tracer.paused:  # inside an op, which is replayed whole
            return
        with self.python_tracer.pausing():
            call = ModuleCall(key, self.loops.locate(self._root), self._open[-1], module)
            call.start, call.speculative = self._tick(), self._speculating
            first = first_input(module, args, kwargs)
            call.input, call.takes = self._abstract(first), self._in_words(key, args, kwargs)
            self._mark(call, "input", first)
            self._open.append(call)
            if self._function is not None:
                self.note_obstacle(
                    "calls a module inside an autograd function (a reentrant checkpoint?)"
                )

    def leave_module(self, output: Any) -> None:
        if not self.python_tracer.paused:
            with self.python_tracer.pausing():
                self._close(self._open.pop(), self._abstract(output), output)

    def finish(self, output: Any) -> None:
        self._close(self._open[0], self._abstract(output), output)
        self.tracker.body.outputs = []
        if self._sizes is not None:
            self._sizes.locate = lambda: None

    def _mark(self, call: ModuleCall, side: CallSide, real: Any) -> None:
        self.tracker.body.steps.append(Mark(call, side))
        if (call.key, side) in self._keep and not self._speculating:
            self.kept[call, side] = trees.map_tensors(Tensor.clone, real)

    def _close(self, call: ModuleCall, output: Any, real: Any) -> None:
        call.output, call.end = output, self._tick()
        self._mark(call, "output", real)
        self.calls.append(call)
        if self._debug and not (real is None and sys.exception()):
            text = describe_value(output if real is None else real)
            log.info("%s%s gives %s", "  " * len(self._open), call.key, text)

    # Ops

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self.python_tracer.paused:
            return func(*args, **(kwargs or {}))
        with self.python_tracer.pausing():
            if private.is_bookkeeping(func):  # each op notes the state of gradients itself
                return func(*args, **(kwargs or {}))
            if name := control.control_name(func):
                return self._control(control.ControlCall.unpack(name, args))
            result = self._op(func, tuple(args), kwargs or {})
            if self._sizes and (raw := operators.raw_name(func)) in ("shape", "size", "numel"):
                tensor, *rest = [*args, *dict(kwargs or {}).values()]
                return self._sizes.read(self.tracker.value(tensor), raw, rest, result)
            return result

    def _op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run and record one call of a PyTorch function."""
        raw_name = operators.raw_name(func)
        leaves = trees.leaves([args, *kwargs.values()])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        reads = [self.tracker.value(tensor) for tensor in tensors]
        dynamic = any(value.dynamic for value in reads)
        if (
            raw_name in operators.METADATA
            or (raw_name in operators.SIZES and not dynamic)
            or (raw_name in operators.AUTOGRAD and self._frozen)
            or (raw_name == "grad_fn" and sites.is_checkpointed(self._root))
        ):
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor):  # `x.type(dtype)` is an op; `x.type()` is not
                return result
        op = self._new_op(func, operators.variable_name(raw_name), args, kwargs)
        op.opaque = not operators.is_stock(func)
        written = operators.written(func, raw_name, args, kwargs)
        self._note_writes(op, [self.tracker.value(tensor) for tensor in written])
        if raw_name in operators.ESCAPES or op.opaque:  # what is done to these cannot be seen
            self.tracker.back_up_storages(value.storage for value in reads)
        versions = list(map(private.version, tensors))
        arguments_text = self._in_words(f"{op.scope}/{op.name}", args, kwargs)
        inspect = self._inspector(op, leaves) if self._inspector else None
        is_left_out = self._leaves_out is not None and self._leaves_out(func, args, kwargs)
        try:
            with private.fake_tensors() if is_left_out else nullcontext():
                result = func(*args, **kwargs)
        except Exception:
            if not self._speculating:  # it only matters if the model catches the error
                self.note_obstacle(f"goes on after an error in {op.name}")
            raise
        if inspect is not None:
            inspect(result)
        bumped = zip(reads, tensors, versions, strict=True)
        self._note_writes(op, [value for value, x, was in bumped if private.version(x) != was])
        self._note_randomness(op)

        self._check(op, raw_name, leaves)
        if raw_name == "view_as" and self._function is not None:
            self._function[1][id(args[0])] = result
        dynamic = dynamic or operators.may_be_shaped_by_data(func, op.name, args, tensors)
        if self._bind_results(op, result, dynamic):
            is_sequence = isinstance(result, (tuple, list))
            if dynamic and is_sequence and op.name not in recurrent.RNN_KERNELS:
                op.guard = Guard(len(result), of_length=True)
            self._add(op, result, arguments_text)
            if op.name in recurrent.RNN_KERNELS:
                self._add_layers(op, args, result[0])
            elif op.name in attention.KERNELS and self._function is None:
                self._add_parts(op, attention.shapes(op.name, args, kwargs))
        elif op.writes or (raw_name == "register_hook" and not self._frozen):
            self.tracker.body.steps.append(op)
        elif tensors:
            if not all(map(trees.is_plain, trees.leaves(result))):
                self.note_obstacle(f"reads a tensor's {raw_name}")
            op.guard = Guard(trees.abstract(lambda leaf: leaf, result))
            self.tracker.body.steps.append(op)
            if raw_name not in operators.SIZES:
                self.reads.append((self._open[-1], op.site))
        return result

    def _new_op(self, target: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        args, kwargs = self._abstract((args, kwargs))
        site = self.loops.locate(self._root)
        op = Op(target, name, args, kwargs, self._scope, site, values_in((args, kwargs)))
        op.context = self._context(torch.is_grad_enabled())
        return op

    def _context(self, gradients: bool) -> Context | None:
        autocast = autocast_state()
        if gradients == self._gradients and autocast == self._autocast:
            return None
        return Context(
            gradients=None if gradients == self._gradients else gradients,
            autocast=None if autocast == self._autocast else autocast,
        )

    def _note_writes(self, op: Op, values: Sequence[Value]) -> None:
        storages = {value.storage for value in values} - op.writes
        op.writes |= storages
        name = self.tracker.before_write(storages)
        if name is not None and self._frozen:
            self.note_obstacle(f"writes to {name}")

    def _note_randomness(self, op: Op) -> None:
        if self._speculating:  # fake tensors draw nothing
            op.random = operators.may_draw(op.name)
        else:
            before, self._random = self._random, RandomState()
            op.random = not before.same_as(self._random)

    def _check(self, op: Op, raw_name: str, leaves: Sequence[Any]) -> None:
        """Note whatever about an op would make its copy differ from it."""
        if op.opaque and not private.is_operator(op.target):
            self.note_obstacle(
                f"calls {op.name} through `__torch_function__`, which hides its code"
            )
        if raw_name in operators.ESCAPES:
            self.note_obstacle(operators.ESCAPES[raw_name])
        if raw_name == "__set__" and operators.attribute_name(op.target) != "requires_grad":
            self.note_obstacle(f"assigns a tensor's {operators.attribute_name(op.target)}")
        if self._frozen and torch.is_grad_enabled():
            self.note_obstacle("turns gradients on")
        for leaf in leaves:
            if not (isinstance(leaf, (Tensor, type)) or trees.is_plain(leaf)):
                cells = getattr(leaf, "__closure__", None) or ()
                held = trees.tensors_in([cell.cell_contents for cell in cells])
                if raw_name != "register_hook" or any(map(self.tracker.knows, held)):
                    self.note_obstacle(f"gives {op.name} a {type(leaf).__name__}")

    def _bind_results(self, op: Op, result: Any, dynamic: bool) -> bool:
        for path, tensor in operators.results_of(result):
            value = self.tracker.bind_result(tensor)
            value.dynamic = dynamic
            op.results[value] = path
        return bool(op.results)

    def _add(self, op: Op, result: Any, takes: str = "") -> None:
        """Append an op that has results, and make it a variable."""
        self.tracker.body.steps.append(op)
        owner = self._open[-1]
        assert owner.module is not None
        if self._function is None and (owner.parent is None or _names_its_ops(owner.module)):
            values = iter(op.results)
            output = trees.abstract(
                lambda x: next(values) if isinstance(x, Tensor) else x, result, 0
            )
            call = self._call(f"{op.scope}/{op.name}", op)
            call.takes = takes
            self._close(call, output, result)

    def _call(self, key: str, op: Op) -> ModuleCall:
        return ModuleCall(
            key, op.site, self._open[-1], start=self._tick(), speculative=self._speculating
        )

    def _add_layers(self, op: Op, args: tuple[Any, ...], output: Tensor) -> None:
        if caller := recurrent.stock_caller(self._root):
            op.order = self._abstract(recurrent.batch_order(caller))
            op.reads += values_in(op.order)
            for index, shape in enumerate(recurrent.layer_shapes(args, output)):
                op.layers.append(Value(shape, output.dtype, self.tracker.body))
                call = self._call(recurrent.layer_key(op.scope, index), op)
                call.fused = True
                self._close(call, op.layers[-1], None)

    def _add_parts(self, op: Op, shapes: dict[str, torch.Size]) -> None:
        dtype = next(iter(op.results)).dtype
        for part, shape in shapes.items():
            is_map = part == attention.ATTENTION_MAP
            part_dtype = torch.promote_types(dtype, torch.float32) if is_map else dtype
            op.parts[part] = Value(shape, part_dtype, self.tracker.body)
            call = self._call(f"{op.scope}/{part}", op)
            call.derived = True
            self._close(call, op.parts[part], None)

    # Custom autograd functions: one op each, so that a copy keeps their backward

    def enter_function(self, function: Any, args: tuple[Any, ...], gradients: bool) -> None:
        op = self._new_op(function.apply, function.__name__, args, {})
        op.context = self._context(gradients)  # by now, autograd has turned them off
        self._check(op, "apply", trees.leaves(args))
        self._function = op, {}
        self.tracker.body = Body(self.tracker.body)

    def leave_function(self, returned: Any) -> None:
        assert self._function is not None and self.tracker.body.parent is not None
        (op, views), self._function = self._function, None
        inner, self.tracker.body = self.tracker.body, self.tracker.body.parent
        op.writes = {x for step in inner.walk() if isinstance(step, Op) for x in step.writes}
        # Autograd replaces an argument that was returned as it came with a view of it.
        for path, tensor in operators.results_of(returned):
            value = self.tracker.bind(views.get(id(tensor), tensor))
            value.dynamic = True
            op.results[value] = path
        self.tracker.body.steps.append(op)

    # torch.cond, while_loop, scan and map

    def _control(self, call: control.ControlCall) -> Any:
        op = self._new_op(control.RUNNERS[call.name], call.name, (call.lead, call.operands), {})
        bodies = [Body(self.tracker.body) for _ in call.functions]
        traced = [partial(self._body, call, bodies, index) for index in range(len(bodies))]
        if self._speculating:
            results = self._run_blind(call, traced, predicate=True)
        else:
            results = call.run(traced)
        result = call.structured(results)
        if any(body.outputs is None for body in bodies):
            # Like PyTorch's own tracer, run what the example did not reach on fake tensors.
            # A body that needs real values stays untraced, and fails a guard when reached.
            with suppress(Exception), self._speculation():
                self._run_blind(call, traced, predicate=bodies[0].outputs is None)
        if call.name == "cond" and len({str(shape) for shape in call.structures.values()}) > 1:
            self.note_obstacle("has a torch.cond whose branches return different structures")
        if not all(isinstance(leaf, Tensor) or leaf is None for leaf in results):
            self.note_obstacle(f"carries a Python number, not a tensor, through {call.name}")
        lead, operands = op.args
        op.args = (*lead, *bodies, *operands)
        inner = [step for body in bodies for step in body.walk() if isinstance(step, Op)]
        op.random = any(step.random for step in inner)
        op.opaque = any(step.opaque for step in inner)
        op.writes = {storage for step in inner for storage in step.writes}
        for index, leaf in enumerate(results):
            if isinstance(leaf, Tensor):
                value = self.tracker.bind(leaf)
                value.dynamic = True
                op.results[value] = (0, index)
        self._add(op, result)
        return result

    @staticmethod
    def _run_blind(
        call: control.ControlCall, traced: Sequence[control.BodyFunction], predicate: bool
    ) -> Sequence[Any]:
        """Run without reading any value: one given branch, or one trip of a `while_loop`."""
        if call.name == "while_loop":
            answers = iter((True, False))
            return call.run([lambda *carry: ([next(answers)], traced[0](*carry)[1]), traced[1]])
        return call.run(traced, predicate) if call.name == "cond" else call.run(traced)

    @contextmanager
    def _speculation(self) -> Iterator[None]:
        """A context for tracing, on fake tensors, a body that the run did not reach."""
        if self._speculating:
            yield
            return
        self._speculating = True
        try:
            with private.fake_tensors():
                yield
        finally:
            self._speculating = False
            self._state.clear_caches_of_fake_tensors()

    def _body(
        self, call: control.ControlCall, bodies: list[Body], index: int, *operands: Any
    ) -> control.BodyResult:
        """Run one trip of a body. The first is the sub-block; later ones only add calls."""
        outer, first = self.tracker.body, bodies[index]
        body = self.tracker.body = Body(outer)
        try:
            # New objects, so that an operand is not mistaken for a tensor that the body captures.
            views = [x[...] if isinstance(x, Tensor) else x for x in operands]
            body.inputs = [self.tracker.bind(x) for x in views if isinstance(x, Tensor)]
            for value in body.inputs:
                value.dynamic = True
            with self, self.python_tracer.pausing(paused=False):
                results, _ = call.body(index, *views)
            body.outputs = self._abstract(list(results))
        finally:
            self.tracker.body = outer
        signatures = [[(x.shape, x.dtype) for x in trip.inputs] for trip in (first, body)]
        if first.outputs is None:
            bodies[index] = body
        elif signatures[0] != signatures[1]:
            self.note_obstacle(f"changes a shape or dtype between the steps of {call.name}")
        return results, []
