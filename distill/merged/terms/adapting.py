"""Choose the adapter for two variables of a merged program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from distill import adapters
from distill.adapters import Adapter, AdapterNeeds, AttentionAdapter, ShapeAndLayout
from distill.errors import InputError, ShapeMismatch, VocabularyMismatch, WouldBroadcast
from distill.graph import OUTPUT, Model, Variable, frozen, preserved_random_state
from distill.layout import ATTENTION, UNKNOWN, Layout
from distill.losses import Loss
from distill.losses.base import declarations
from distill.matching import tokens
from distill.merged.terms.pairing import Pairing, Repadding

# What is as wide as the vocabulary, and wider than this, is logits whatever the loss.
_WIDEST_FEATURES = 8192


@dataclass(frozen=True)
class AdapterOptions:
    """What the user said about lining two variables up."""

    adapter: nn.Module | str | None = "auto"
    axes: tuple[Layout | None, Layout | None] = (None, None)
    vocabulary: int | None = None
    # Learn a linear map even between equal widths.
    linear: bool = False
    # The loss will be called with just two tensors: no mask, target or list.
    plain_call: bool = False

    @classmethod
    def for_each(
        cls, count: int, adapter: Any, axes: Any, vocabulary: Any
    ) -> list["AdapterOptions"]:
        """The options for each of a loss's variables. `adapter` may be a list with one for each."""
        per_variable = list(adapter) if isinstance(adapter, list | tuple) else [adapter] * count
        if len(per_variable) != count:
            raise InputError(
                f"adapter is one module, or a list with one for each of {count} variables."
            )
        return [cls.of(entry, axes, vocabulary) for entry in per_variable]

    @classmethod
    def of(cls, adapter: Any, axes: Any, vocabulary: Any) -> "AdapterOptions":
        """The checked options from the arguments of `add_loss`."""
        linear = isinstance(adapter, str) and adapter == "linear"
        adapter = "auto" if linear else adapter
        if not isinstance(adapter, nn.Module | None) and adapter != "auto":
            raise InputError(f"adapter is a module, None, 'auto' or 'linear', not {adapter!r}.")
        pair = axes if isinstance(axes, tuple | list) else (axes, axes)
        if len(pair) != 2:
            raise InputError(f"axes is one layout, or the student's and the teacher's: {axes!r}.")
        ours, theirs = (None if side is None else Layout.of(side) for side in pair)
        if isinstance(vocabulary, tuple | list) and len(vocabulary) == 2:
            vocabulary = adapters.shared_vocabulary(*vocabulary)
        if vocabulary is not None and (type(vocabulary) is not int or vocabulary < 1):
            raise InputError("vocabulary is a number of classes, or the two models' tokenisers.")
        if adapter != "auto" and vocabulary is not None:
            raise InputError("vocabulary= is for the automatic adapter. Leave adapter= out.")
        return cls(adapter, (ours, theirs), vocabulary, linear)


def _described(variable: Variable, told: Layout | None, loss: Loss) -> ShapeAndLayout:
    """A variable's shape and layout, after what the user and the loss say about its axes."""
    layout, rank = variable.layout, len(variable.shape)
    if told is not None:
        if len(told.axes) != rank:
            raise ShapeMismatch(f"The axes '{told.axes}' do not describe {variable}.")
        # Letters alone leave standing what the ops showed about tokens and direction.
        base = layout if told == Layout(told.axes) else told
        layout = replace(base, axes=told.axes, padded=layout.padded, shuffled=())
    elif loss.on_attention and rank == 4:
        layout = replace(layout, axes=ATTENTION)
    elif rank > 1 and layout.axes != ATTENTION:
        axis = loss.axis % rank if loss.axis is not None and -rank <= loss.axis < rank else None
        if axis and axis != layout.features:
            layout = Layout("b" + UNKNOWN * (rank - 1)).with_features(axis)
        elif loss.on_logits and layout.features is None:
            layout = layout.with_features(rank - 1)
    return ShapeAndLayout(variable.shape, layout)


def _are_like_outputs(variables: Sequence[Variable]) -> bool:
    """Whether both are what their models return, in one shape. Those are compared as they are."""
    returned = all(x.call is not None and x.call.key == OUTPUT for x in variables)
    return returned and variables[0].shape == variables[1].shape


def _as_returned(ours: Variable, theirs: Variable) -> tuple[Variable, Variable]:
    """The pair, taken to be in one order if they are like outputs.

    A mask must still follow that order if both run backwards.
    """
    if not _are_like_outputs((ours, theirs)):
        return ours, theirs
    backwards = ours.layout.backwards and theirs.layout.backwards
    first, second = (
        replace(side, layout=replace(side.layout, backwards=backwards, shuffled=()))
        for side in (ours, theirs)
    )
    return first, second


def _with_strides(
    plan: adapters.AdapterPlan, variables: Sequence[Variable]
) -> adapters.AdapterPlan:
    """The plan, with the stride and offset at which each side's positions see the input."""
    sides = []
    for side, variable in zip(plan.sides, variables, strict=True):
        axes = [] if side.becomes_map or side.becomes_vector else side.layout.positions
        framings = [variable.framing(x) if side.layout.axes[x] in "st" else None for x in axes]
        sides.append(replace(side, framings=tuple(framings)))
    strides = [[x and x.stride for x in side.framings] for side in sides]
    if _are_like_outputs(variables) and strides[0] != strides[1]:
        return plan
    return replace(plan, student=sides[0], teacher=sides[1])


def _agreeing(
    sides: list[ShapeAndLayout], variables: tuple[Variable, Variable]
) -> list[ShapeAndLayout]:
    """The sides with one layout if their shapes are equal, and moving axes would part them.

    A forecaster's last layer may run over time, and its output is still laid out as the other's.
    """
    ours, theirs = sides
    if list(ours.shape) != list(theirs.shape) or None in (x.layout.features for x in sides):
        return sides
    if not _are_like_outputs(variables) and (ours.width, ours.sizes) == (
        theirs.width,
        theirs.sizes,
    ):
        return sides
    axes = max(sides, key=lambda side: side.layout.axes.index("c")).layout.axes
    return [ShapeAndLayout(shape, replace(layout, axes=axes)) for shape, layout in sides]


def _repadding(sides: list[ShapeAndLayout]) -> Repadding | None:
    """Where just one side was packed, describe it at its length before that."""
    packed = [side.layout.padded is not None for side in sides]
    if packed[0] == packed[1] or any(len(side.shape) != 3 for side in sides):
        return None
    side, axes = packed.index(True), [described.layout.positions[0] for described in sides]
    shape, layout = list(sides[side].shape), sides[side].layout
    shape[axes[side]] = span = layout.padded or 0
    sides[side] = ShapeAndLayout(shape, layout)
    return Repadding(side, (axes[0], axes[1]), span / sides[1 - side].shape[axes[1 - side]])


def _needs(
    loss: Loss,
    options: AdapterOptions,
    sides: Sequence[ShapeAndLayout],
    ids: tokens.TokenComparison,
) -> AdapterNeeds:
    widths = [side.shape[side.layout.features or -1] for side in sides]
    over_tokens = ids.predicted and min(widths) > _WIDEST_FEATURES
    on_logits = loss.on_logits or options.vocabulary is not None or over_tokens
    padded = ids.predicted and widths[0] != widths[1] and adapters.is_padding(*widths)
    return AdapterNeeds(
        same_width=loss.same_width,
        same_positions=loss.same_positions,
        on_logits=on_logits,
        classes=options.vocabulary or (min(widths) if on_logits and padded else None),
        axes_named=any(options.axes),
        linear=options.linear,
    )


def _check_tokens(plan: adapters.AdapterPlan, ids: tokens.TokenComparison) -> None:
    if plan.needs.axes_named or not plan.needs.same_positions or not ids.both:
        return
    if ids.differ and (plan.resizes or (plan.needs.on_logits and ids.predicted)):
        raise VocabularyMismatch(
            "The two models read different token ids, so their positions and vocabularies do not "
            "correspond. Use one tokeniser, or a loss on whole samples such as RKD. If they do "
            f"correspond, say so with axes='{plan.student.layout.axes}'."
        )
    if plan.resizes and plan.needs.on_logits:
        raise ShapeMismatch(
            "Tokens' logits cannot be averaged. Name the tokens that only one side has, such as "
            "with axes=('btc', Layout('btc', before=1))."
        )


def _broadcast(first: Sequence[int], second: Sequence[int]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def _width_alone(
    loss: Callable[..., Any], plan: adapters.AdapterPlan, like: Tensor | None
) -> Pairing | None:
    """An adapter of the width alone, if a user's function takes unequal positions.

    One that pools over them does, and resampling would silently change what it computes. One call
    on random tensors tells.
    """
    ours, theirs = (side.example for side in plan.sides)
    shape = list(ours.shape)
    shape[ours.layout.axes.index("c")] = theirs.width
    if plan.needs.axes_named or plan.needs.on_logits or _broadcast(shape, theirs.shape):
        return None
    device, dtype = (None, None) if like is None else (like.device, like.dtype)
    with frozen(loss if isinstance(loss, nn.Module) else nn.Module()), preserved_random_state():
        try:
            loss(*(torch.randn(x, device=device, dtype=dtype) for x in (shape, theirs.shape)))
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            return None
    alike = adapters.plan(ours, ShapeAndLayout(shape, ours.layout), plan.needs)
    return Pairing(Adapter(alike), ours.layout.features, two_sided=False)


def _automatic(
    loss: Callable[..., Any],
    models: tuple[Model, Model],
    variables: tuple[Variable, Variable],
    options: AdapterOptions,
) -> Pairing:
    declared = declarations(loss)
    sides = [_described(x, told, declared) for x, told in zip(variables, options.axes, strict=True)]
    sides = sides if any(options.axes) else _agreeing(sides, variables)
    repadding, ids = _repadding(sides), tokens.compare(models, variables)
    plan = adapters.plan(sides[0], sides[1], _needs(declared, options, sides, ids))
    equal = plan.needs.same_width and plan.needs.same_positions
    if plan.on_attention:
        return Pairing(AttentionAdapter(plan), equal=equal)
    if not declared.declares_shapes and options.plain_call and sides[0].sizes != sides[1].sizes:
        like = next(models[0].module.parameters(), None)
        if (pairing := _width_alone(loss, plan, like)) is not None:
            return pairing
    _check_tokens(plan, ids)
    if len(plan.teacher.sizes) < declared.least_positions:
        declared.check_shapes(sides[1].shape[:2], sides[1].shape[:2], 1)
    plan = _with_strides(plan, variables)
    adapter = Adapter(plan, models[0].names.batch_axis, for_tally=declared.forward_is_tally)
    packed = all(side.layout.padded is not None and len(side.shape) == 3 for side in sides)
    return Pairing(adapter, equal=equal, repadding=repadding, packed=packed)


def _plain(
    loss: Loss, ours: Variable | None, theirs: Variable | None, options: AdapterOptions
) -> Pairing:
    """A pairing with the user's adapter, or none."""
    adapter = options.adapter if isinstance(options.adapter, nn.Module) else None
    pairs = list(zip((ours, theirs), options.axes, strict=True))
    sides = [_described(x, told, loss) for x, told in (pairs[::-1] if adapter else pairs) if x]
    axis = next((x.layout.features for x in sides if x.layout.features is not None), None)
    return Pairing(adapter, axis)


def _needs_nothing(ours: Variable, theirs: Variable, options: AdapterOptions) -> bool:
    """Whether the shapes are equal, with nothing known of their axes.

    A mask may then cover any leading ones.
    """
    unsaid = not (options.linear or options.vocabulary or any(options.axes))
    unknown = all(set(x.layout.axes) <= {"b", UNKNOWN} for x in (ours, theirs))
    in_order = not any(x.layout.backwards or x.layout.shuffled for x in (ours, theirs))
    return ours.shape == theirs.shape and (len(ours.shape) < 2 or (unsaid and unknown and in_order))


def choose(
    loss: Callable[..., Any],
    models: tuple[Model, Model | None],
    ours: Variable | None,
    theirs: Variable | None,
    options: AdapterOptions,
) -> Pairing:
    """The pairing of two variables for a loss, with the adapter that it needs.

    A variable that is None is a target, or one that the example did not reach.
    """
    declared = declarations(loss)
    plain, (student, teacher) = _plain(declared, ours, theirs, options), models
    if teacher is None or isinstance(options.adapter, nn.Module):
        return plain
    if ours is not None and theirs is not None:
        ours, theirs = _as_returned(ours, theirs)
    if ours is None or theirs is None or _needs_nothing(ours, theirs, options):
        equal = not declared.declares_shapes and options.adapter is not None
        return Pairing(None, plain.axis, equal=equal)
    try:
        if options.adapter is not None:
            return _automatic(loss, (student, teacher), (ours, theirs), options)
        is_fixed = -1 not in ours.shape + theirs.shape
        if declared.declares_shapes and declared.same_positions and is_fixed:
            axis = declared.feature_axis(torch.empty(ours.shape, device="meta"), plain.axis)
            declared.check_shapes(ours.shape, theirs.shape, axis)
        return plain
    except ShapeMismatch as error:
        # A user's function may well reduce over the axis that differs. If it does not, it fails
        # by itself, unless the shapes broadcast.
        certain = isinstance(error, VocabularyMismatch | WouldBroadcast) or any(options.axes)
        if not (certain or declared.declares_shapes or _broadcast(ours.shape, theirs.shape)):
            return plain
        raise type(error)(
            f"The student's '{ours.name}' is {list(ours.shape)}, but '{theirs.name}' is "
            f"{list(theirs.shape)}. {error}"
        ) from None
