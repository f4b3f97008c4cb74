"""The ops that are known to keep samples apart. Any other is taken to mix them."""

from distill.graph import FUSED_ATTENTION, RNN_KERNELS, STOCK_ATTENTION, Op, is_pointwise
from distill.store.separation import computing, moving, products
from distill.store.separation.computing import Rule, along, on_last

_POINTWISE = """relu relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid
    softplus softsign logsigmoid tanhshrink threshold sigmoid tanh masked_fill and or xor invert
    floordiv mod rsub rdiv rpow clip nan_to_num fill zero copy where"""
_CONVERTING = """to type type_as float double half bfloat16 long int bool contiguous clone detach
    data dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"""
_REDUCTIONS = "sum mean amax amin std var logsumexp argmax argmin norm linalg_vector_norm"
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_POOLS = " ".join(
    f"{kind}_pool{rank}d"
    for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg")
    for rank in (1, 2, 3)
)
_BY_NAMES: dict[str, Rule] = {
    _POINTWISE: computing.pointwise,
    _CONVERTING: computing.converted,
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze": moving.reshape,
    "permute transpose swapaxes swapdims movedim moveaxis t T mT": moving.permute,
    "expand expand_as repeat": moving.expand,
    "zeros_like ones_like full_like": moving.filled_like,
    "new_zeros new_ones new_full": moving.new_filled,
    "cat concat concatenate stack": moving.concatenate,
    "unbind select": moving.drop_axis,
    "getitem": moving.getitem,
    "setitem": moving.setitem,
    "chunk split tensor_split": along(2, 0),
    "narrow index_select cumsum cumprod log_softmax": along(1),
    "glu sort": along(1, -1),
    "topk": along(2, -1),
    "normalize": along(2, 1),
    "roll": along(2, name="dims"),
    "pad": computing.pad,
    "softmax": computing.softmax,
    _REDUCTIONS: computing.reduction,
    "max min": computing.extreme,
    _CONVOLUTIONS: computing.convolution,
    f"{_POOLS} interpolate group_norm local_response_norm": computing.on_each_sample,
    "pixel_shuffle pixel_unshuffle": on_last(3),
    "instance_norm": computing.instance_norm,
    "batch_norm": computing.batch_norm,
    "prelu": along(2, 1),
    "layer_norm rms_norm": computing.layer_norm,
    "linear": computing.linear,
    "embedding": computing.embedding,
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": computing.cell,
    " ".join(RNN_KERNELS): computing.recurrent,
    "matmul mm bmm": products.matmul,
    "addmm baddbmm": products.added_product,
    "einsum": products.einsum,
    FUSED_ATTENTION: products.fused_attention,
    STOCK_ATTENTION: products.stock_attention,
}
_RULES = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}


def rule_for(op: Op) -> Rule | None:
    # A rule takes the first tensor for the op's input, and a result's shape for given.
    if not op.args or "out" in op.kwargs or any(value.dynamic for value in op.results):
        return None
    if op.name == "flip" and len(op.args) < 3:
        return along(1, name="dims")
    return _RULES.get(op.name, computing.pointwise if is_pointwise(op.name) else None)
