"""What every loss shares: its call, what it declares, its precision, settings and checks."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from inspect import getmembers, isfunction, signature
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from distill.errors import InputError, ShapeMismatch
from distill.losses import masks
from distill.schedules import Setting, is_number, value_at

_NO_CONTEXT = nullcontext()
# Each promise that a loss makes about its computation, with the methods whose overriding could
# break it. None stands for any method but those in `_HARMLESS`.
_PROMISES = {
    "forward_is_tally": {"forward", "__call__"},
    "ignores_masked": {"forward", "__call__", "tally", "_keep"},
    "count_unit": None,
    "sums_positions": None,
    "is_cross_entropy": None,
}
_HARMLESS = {"__init__", "__repr__", "extra_repr"}


class Tally(NamedTuple):
    """A loss before its last division. Sums and counts add up over batches and ranks."""

    unscaled: Tensor
    # How many positions or samples counted.
    size: Tensor | int
    # Kept apart, so that the mean takes one op and not two.
    scale: float = 1.0

    @property
    def sum(self) -> Tensor:
        return self.unscaled if self.scale == 1 else self.unscaled * self.scale

    @property
    def mean(self) -> Tensor:
        unscaled, size, scale = self
        if isinstance(size, Tensor):
            return self.sum / torch.where(size > 0, size, 1)
        return unscaled if scale == size else unscaled * (scale / (size or 1))


class CrossEntropyInputs(NamedTuple):
    """The arguments of a cross-entropy on class indices, with one label for each position."""

    logits: Tensor
    labels: Tensor
    ignore_index: int
    label_smoothing: float


class Loss(nn.Module):
    """The base of all losses. `loss(student, teacher, mask=None)` is a mean over what counts.

    `tally` takes the same arguments, and returns the sum and the count behind that mean. Both
    compute in float32 or wider, whatever the autocast. The features or classes are on `axis`. Where
    that is None, a merged program supplies it; else it is 1 for features with four or more axes,
    and otherwise the last.

    The class attributes declare what a loss needs, and what it promises about its computation. A
    subclass that overrides the computation loses each promise that it does not make again.
    """

    # Whether the two sides need equal widths, and equal positions. Adapters see to both.
    same_width: ClassVar[bool] = True
    same_positions: ClassVar[bool] = True
    # Logits get no learned adapter: it would learn the classes in the student's place.
    on_logits: ClassVar[bool] = False
    # Whether a sample's part of the value depends on which others share its batch.
    depends_on_batch: ClassVar[bool] = False
    # The least number of axes besides batch and features.
    least_positions: ClassVar[int] = 0
    # How many variables a side it takes, as a list, at least and at most. None for one alone.
    takes_list: ClassVar[tuple[int, float] | None] = None
    # Whether that list holds layers, which one pattern may name, and not the parts of a layer.
    lists_layers: ClassVar[bool] = True
    # Whether it compares attention maps, `[batch, heads, queries, keys]`.
    on_attention: ClassVar[bool] = False
    # Whether it takes all that the student returns, as it is, and no teacher.
    on_whole_output: ClassVar[bool] = False
    # Whether it must have `size_for` called. Each pair of variables then gets a copy of it.
    needs_widths: ClassVar[bool] = False
    # Whether these attributes and `check_shapes` tell the shapes it takes. A function's do not.
    declares_shapes: ClassVar[bool] = True

    # The promises. Calling it gives `tally(...).mean`, so a merged program may call `tally`.
    forward_is_tally: ClassVar[bool] = True
    # It reads nothing under its mask, so the teacher's store need not keep that.
    ignores_masked: ClassVar[bool] = True
    # What its tally counts. Accumulation then gets the counts from the batch, with no rehearsal.
    count_unit: ClassVar[Literal["positions", "samples", "pairs", "labels"] | None] = None
    # Its sum adds up one value for each position, from the two sides' logits there alone. It can
    # then be computed with the heads, a few positions at a time.
    sums_positions: ClassVar[bool] = False
    # Against class indices, it is what `as_cross_entropy` says. That too is computed with the head.
    is_cross_entropy: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for promise, methods in _PROMISES.items():
            maker = next(base for base in cls.__mro__ if promise in vars(base))
            if maker is cls or not getattr(cls, promise):
                continue
            inherited = getmembers(maker, isfunction)
            overridden = {name for name, method in inherited if getattr(cls, name) is not method}
            breaking = overridden - _HARMLESS if methods is None else overridden & methods
            if breaking:
                setattr(cls, promise, None if promise == "count_unit" else False)
        if not cls.forward_is_tally:  # fused heads would bypass its `forward`
            cls.sums_positions = cls.is_cross_entropy = False

    def __init__(self, axis: int | None = None) -> None:
        super().__init__()
        if not isinstance(axis, int | None):
            raise InputError(f"{type(self).__name__}'s axis is a whole number, not {axis!r}.")
        self.axis = axis
        # Each scheduled setting, by the name of the attribute that holds its present value.
        self.schedules: dict[str, Setting] = {}

    def forward(self, student: Any, teacher: Any, mask: Any = None, **more: Any) -> Tensor:
        return self.tally(student, teacher, mask, **more).mean

    def tally(
        self, student: Any, teacher: Any, mask: Any = None, *, axis: int | None = None, **more: Any
    ) -> Tally:
        """The sum of the loss over what the mask keeps, and how many positions or samples count."""
        axis = self.feature_axis(student, axis)
        self.check_shapes(student.shape, teacher.shape, axis)
        keep = None if mask is None else self._keep(mask, student, axis)
        if keep is not None or not student.dtype is teacher.dtype is torch.float32:
            student, teacher = cleaned(student, teacher, keep)
        if not student.numel():
            return Tally(student.sum(), 0)
        with full_precision(student):
            return self._tally(student, teacher, keep, axis, **more)

    def _keep(self, mask: Tensor, student: Tensor, axis: int) -> Tensor:
        """The mask as booleans that broadcast against the student's variable."""
        return masks.per_position(mask, student, axis)

    def _tally(self, student: Tensor, teacher: Tensor, keep: Tensor | None, axis: int) -> Tally:
        """The loss on checked, widened tensors that are zero wherever `keep` is False."""
        raise NotImplementedError

    def size_for(
        self, student: Sequence[int], teacher: Sequence[int], positions: int, like: Tensor | None
    ) -> None:
        """Prepare for variables of these widths, with this many axes of positions.

        Any weights take the device and the dtype of `like`.
        """

    def teacher_parameters(self, layer: nn.Module) -> dict[str, str]:
        """Keyword of `tally` -> the name of a parameter of the teacher's layer that it reads."""
        return {}

    def compares_samples(self, keywords: Collection[str]) -> bool:
        """`depends_on_batch`, when `tally` gets these of the `teacher_parameters`."""
        return self.depends_on_batch

    @property
    def takes_kept_channels(self) -> bool:
        """Whether a pruned student is compared with just the teacher's channels that it kept."""
        return self.same_width

    def suits_labels(self, rows: Tensor) -> bool:
        """Whether labels with an entry for each output, on their last axis, look like its own."""
        return True

    def count_labels(self, labels: Tensor | None, mask: Tensor | None) -> Tensor | int | None:
        """A number in proportion to its count on these labels; None if they do not tell it."""
        return labels.numel() if labels is not None and mask is None else None

    def as_cross_entropy(
        self, student: Any, labels: Any, keep: Tensor | None
    ) -> CrossEntropyInputs | None:
        """The cross-entropy that it comes down to here, if any. `keep` has the labels' shape."""
        return None

    def feature_axis(self, tensor: Any, told: int | None = None) -> int:
        """The axis of features or classes. `told` is what a merged program knows of it."""
        if not isinstance(tensor, Tensor):
            raise InputError(f"{type(self).__name__} takes tensors, not a {type(tensor).__name__}.")
        rank, axis = tensor.ndim, told if self.axis is None else self.axis
        if axis is None:
            axis = 1 if rank >= 4 and not self.on_logits else -1
        if not -rank <= axis < rank:
            raise InputError(f"{type(self).__name__}: {list(tensor.shape)} has no axis {axis}.")
        return axis % rank

    def check_shapes(self, student: Sequence[int], teacher: Sequence[int], axis: int) -> None:
        """Raise `ShapeMismatch` unless it can compare variables of these shapes."""
        if student != teacher:
            ours, theirs = ([*shape[:axis], *shape[axis + 1 :]] for shape in (student, teacher))
            if self.same_width or ours != theirs:
                what = "shapes" if self.same_width else f"shapes apart from axis {axis}"
                raise ShapeMismatch(
                    f"{type(self).__name__} needs equal {what}, but the student's is "
                    f"{list(student)} and the teacher's {list(teacher)}."
                )
        if self.least_positions and len(student) - 2 < self.least_positions:
            raise ShapeMismatch(
                f"{type(self).__name__} compares sequences or maps, and {list(student)} has no "
                "positions. Pick an earlier variable, or a loss for vectors such as MSE or RKD."
            )

    def _positive(self, name: str, setting: Setting) -> float:
        """The first value of a positive setting, which `follow_schedules` then keeps current."""
        if callable(setting):
            self.schedules[name] = setting
        return self._checked(name, value_at(setting, 0, 1) if callable(setting) else setting)

    def _checked(self, name: str, value: Any) -> float:
        if not is_number(value) or value <= 0:
            kind = type(self).__name__
            raise InputError(f"{kind}'s {name} must be a positive number, not {value!r}.")
        return float(value)

    def _within(self, name: str, value: Any, most: float = torch.inf) -> float:
        if not is_number(value) or not 0 <= value <= most:
            limits = "at least 0" if most == torch.inf else f"from 0 to {most:g}"
            raise InputError(f"{type(self).__name__}'s {name} must be {limits}, not {value!r}.")
        return float(value)

    def follow_schedules(self, step: int, total: int | None = None) -> None:
        """Give each scheduled setting its value at this step."""
        for name, setting in self.schedules.items():
            setattr(self, name, self._checked(name, value_at(setting, step, total)))

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that differ from their defaults."""
        arguments = signature(type(self).__init__).parameters.values()
        current = vars(self) | self.schedules
        values = {x: current.get(x.name, x.default) for x in arguments}
        return {x.name: value for x, value in values.items() if value != x.default}

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({', '.join(shown)})"


class _Function(Loss):
    """The declarations of a plain callable, which promises nothing."""

    declares_shapes = forward_is_tally = ignores_masked = False


_FUNCTION = _Function()


def declarations(loss: Callable[..., Any]) -> Loss:
    """What a loss declares: a `Loss` itself, or the defaults for any other callable."""
    return loss if isinstance(loss, Loss) else _FUNCTION


class LazyLoss(Loss):
    """A loss with weights of its own, made once the widths are known.

    `add_loss` makes them at once. Used alone, the loss makes them at its first call.
    """

    needs_widths = True
    _sizes: tuple[tuple[int, ...], tuple[int, ...], int] | None = None

    def size_for(
        self, student: Sequence[int], teacher: Sequence[int], positions: int, like: Tensor | None
    ) -> None:
        sizes = tuple(student), tuple(teacher), positions
        if self._sizes is None:
            with torch.inference_mode(False):
                self._make_weights(*sizes)
                if like is not None:
                    self.to(like.device, torch.promote_types(like.dtype, torch.float32))
            self._sizes = sizes
            self.train(self.training)
        elif sizes != self._sizes:
            raise ShapeMismatch(
                f"This {type(self).__name__} has weights for the widths {list(self._sizes[0])} and "
                f"{list(self._sizes[1])}, not {list(student)} and {list(teacher)}, or for another "
                "number of axes. Give each pair of variables a loss of its own."
            )

    def _make_weights(self, student: Sequence[int], teacher: Sequence[int], positions: int) -> None:
        raise NotImplementedError


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32, or in float64 if it already is."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def cleaned(student: Tensor, teacher: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both in one wide dtype, and zero where they do not count."""
    student, teacher = widened(masks.zeroed(student, keep)), widened(masks.zeroed(teacher, keep))
    return (
        (student, teacher)
        if student.dtype is teacher.dtype
        else (student.double(), teacher.double())
    )


def full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    """Switch autocast off, which would lower every matrix product."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return _NO_CONTEXT


def unit(tensor: Tensor, axis: int) -> Tensor:
    """`tensor` over its length. A zero stays zero, with a gradient that half precision can hold."""
    length: Tensor = torch.linalg.vector_norm(tensor, dim=axis, keepdim=True)
    return tensor / torch.threshold(length, 0, 1)


def by_channel(tensor: Tensor, axis: int) -> Tensor:
    """`[batch, channels, positions]`."""
    moved = tensor if axis == 1 else tensor.movedim(axis, 1)
    return moved.flatten(2) if moved.ndim > 2 else moved.unsqueeze(2)


def through(layer: nn.Module, tensor: Tensor) -> Tensor:
    """`layer(tensor)` in the tensor's dtype, even after `merged.half()` has lowered the layer."""
    weights = dict(layer.named_parameters())
    if all(weight.dtype is tensor.dtype for weight in weights.values()):
        result: Tensor = layer(tensor)
    else:
        raised = {name: weight.to(tensor.dtype) for name, weight in weights.items()}
        result = torch.func.functional_call(layer, raised, tensor)
    return result
