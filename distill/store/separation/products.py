"""Rules for products of two activations, and for fused attention."""

import torch

from distill.graph import (
    ATTENTION_MAP,
    FUSED_ATTENTION,
    STOCK_ATTENTION,
    Value,
    attention_arguments,
    values_in,
)
from distill.store.separation.computing import require_zero_padding
from distill.store.separation.operands import SymbolicOp
from distill.store.separation.padding import Hides, KeyMask, is_set, is_very_negative, is_zero
from distill.store.separation.shapes import (
    TOKENS,
    Axis,
    Shape,
    broadcast,
    is_plain,
    plain,
    require,
)


def _product(call: SymbolicOp, left: Value, right: Value) -> Shape:
    rows, columns = call.shape(left), call.shape(right)
    require(len(rows) > 1)
    inner = columns[-2:][0]
    require(rows[-1] == inner)
    if inner == (TOKENS,):
        require_zero_padding(call, left, len(rows) - 1)
    else:
        require(is_plain([inner]))
    if len(columns) == 1:
        return rows[:-1]
    return (*broadcast([rows[:-2], columns[:-2]]), rows[-2], columns[-1])


def matmul(call: SymbolicOp) -> list[Shape]:
    left, right = call.op.args
    is_reflected = getattr(call.op.target, "__name__", "") == "__rmatmul__"
    return [_product(call, right, left) if is_reflected else _product(call, left, right)]


def added_product(call: SymbolicOp) -> list[Shape]:
    """The rule for `addmm` and `baddbmm`."""
    added, left, right = call.op.args
    return [broadcast([call.shape(added), _product(call, left, right)])]


def einsum(call: SymbolicOp) -> list[Shape]:
    equation, operands = call.op.args[0], values_in(call.op.args[1:])
    require(isinstance(equation, str) and "->" in equation and "." not in equation)
    inputs, output = equation.replace(" ", "").split("->")
    axes: dict[str, Axis] = {}
    for letters, value in zip(inputs.split(","), operands, strict=True):
        require(len(set(letters)) == len(letters))
        for letter, axis in zip(letters, call.shape(value), strict=True):
            (axes[letter],) = broadcast([(axis,), (axes.get(letter, ()),)])
    for letter, axis in axes.items():
        if letter not in output and not is_plain([axis]):
            first = inputs.split(",")[0]
            require(axis == (TOKENS,) and letter in first)
            require_zero_padding(call, operands[0], first.index(letter))
    return [tuple(axes[letter] for letter in output)]


def _masks_in(call: SymbolicOp, mask: Value | None, hides_if_boolean: Hides) -> tuple[KeyMask, ...]:
    if mask is None:
        return ()
    hides = hides_if_boolean if mask.dtype is torch.bool else is_very_negative
    return (*call.masks(mask, hides), *call.padding(mask).negative)


def _parts(call: SymbolicOp, samples: Axis, queries: Axis, keys: Axis) -> list[Shape]:
    """The shapes of the variables that are computed beside an attention kernel."""
    shapes: list[Shape] = []
    for part, value in call.op.parts.items():
        if part == ATTENTION_MAP:
            shapes.append((samples, *plain(value.shape[1:2]), queries, keys))
        else:
            shapes.append((samples, queries if part == "query" else keys, *plain(value.shape[2:])))
    return shapes


def fused_attention(call: SymbolicOp) -> list[Shape]:
    arguments = attention_arguments(FUSED_ATTENTION, call.op.args, call.op.kwargs)
    query, key, value = (call.shape(arguments[name]) for name in ("query", "key", "value"))
    require(key[:-1] == value[:-1] and is_plain([query[-1], value[-1]]))
    if arguments.get("enable_gqa"):
        require(is_plain([query[-3], key[-3]]))
        key = (*key[:-3], (), *key[-2:])
    mask, keys = arguments.get("attn_mask"), key[-2]
    scores = (*broadcast([query[:-2], key[:-2]]), query[-2], keys)
    require(mask is None or broadcast([scores, call.shape(mask)]) == scores)
    if arguments.get("is_causal"):  # which goes by the positions on both axes
        require(query[-2] == keys == (TOKENS,) or is_plain([query[-2], keys]))
    elif not is_plain([keys]):
        call.conditions.append((_masks_in(call, mask, is_zero), scores, len(scores) - 1, True))
    require(not call.op.parts or is_plain(scores[1:-2]))
    return [(*scores[:-1], value[-1]), *_parts(call, scores[0], query[-2], keys)]


def stock_attention(call: SymbolicOp) -> list[Shape | None]:
    """The rule for `nn.MultiheadAttention`, whose operands are `[tokens, batch, width]`."""
    arguments = attention_arguments(STOCK_ATTENTION, call.op.args, call.op.kwargs)
    query, key, value = (call.shape(arguments.pop(name)) for name in ("query", "key", "value"))
    require(len(query) == 3 and key[:2] == value[:2] and query[1] == key[1])
    require(is_plain([query[2], key[2], value[2]]))
    pairs, padding = arguments.pop("attn_mask", None), arguments.pop("key_padding_mask", None)
    require(all(is_plain(call.shape(x)) for x in values_in(arguments)))
    require(arguments.get("static_k") is arguments.get("static_v") is None)
    samples, queries, keys = query[1], query[0], key[0]
    require(pairs is None or call.shape(pairs) == (queries, keys))
    require(padding is None or call.shape(padding) == (samples, keys))
    if not is_plain([queries, keys]):
        require(
            not arguments.get("is_causal")
            and arguments["bias_k"] is None
            and not arguments["add_zero_attn"]
        )
    if not is_plain([keys]):
        require(pairs is None)
        call.conditions.append((_masks_in(call, padding, is_set), (samples, keys), 1, True))
    weights: list[Shape | None] = [None] * (len(call.op.results) - 1)
    return [query, *weights, *_parts(call, samples, queries, keys)]
