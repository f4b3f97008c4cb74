"""Record a model as a program, name its variables, and run it copied or live.

The rest of the package imports only the names below. Every use of PyTorch's private API is inside.
"""

from distill.graph.attributes import (
    AnyModule,
    cast_copy,
    deep_copy,
    held_values,
    is_count,
    rewrite_attributes,
    runnable_copy,
    sharing_copy,
    tensor_like,
    tensors_of,
)
from distill.graph.describe import arguments_described, described, placement_of, sized
from distill.graph.flops import new_flop_counter
from distill.graph.hooks import (
    OUTPUT,
    after_call,
    before_call,
    first_input,
    first_keys,
    has_global_hooks,
    module_keys,
    replaced_forwards,
    user_hook,
)
from distill.graph.model import Model
from distill.graph.modes import (
    RandomState,
    all_modules,
    autocast_state,
    frozen,
    has_bfloat16,
    in_mode,
    numbers_of,
    preserved_random_state,
)
from distill.graph.naming.axes import CONVOLUTION, PRODUCTS, RESHAPES
from distill.graph.naming.names import Names, Variable
from distill.graph.naming.rows import batch_axis_of, unflattened
from distill.graph.naming.siblings import (
    described_by_sibling,
    in_order_of_modules,
    may_skip_layers,
    same_name_in_siblings,
)
from distill.graph.naming.taps import Tap
from distill.graph.operators import is_pointwise, is_stock, reads_a_size
from distill.graph.ops.attention import (
    ATTENTION_MAP,
    ATTENTION_PARTS,
    FUSED_ATTENTION,
    STOCK_ATTENTION,
    attention_arguments,
)
from distill.graph.ops.recurrent import RNN_KERNELS
from distill.graph.passes.drop_dead_ops import Keep, KeptOps, drop_dead_ops
from distill.graph.passes.find_heads import find_head
from distill.graph.passes.fingerprint import Fingerprint
from distill.graph.passes.fold_weights import channels_last
from distill.graph.private import rnns_exportable_at_any_length
from distill.graph.program import (
    Block,
    BlockKind,
    Body,
    Mark,
    ModuleCall,
    Op,
    Program,
    Value,
    values_in,
)
from distill.graph.recording.find_control_flow import reaches_control_flow
from distill.graph.recording.record import distinct_tensors, record
from distill.graph.recording.recorder import RecordOptions
from distill.graph.recording.tracker import is_ordinary
from distill.graph.running.copy import GraphBuilder, graph_of, invoke
from distill.graph.running.draws import (
    PINNED_DRAWS,
    PinnedDraws,
    draws_read_by_python,
    generators_of,
    python_random_state,
    seeded_draws,
)
from distill.graph.running.export import export_model
from distill.graph.running.failures import explanation
from distill.graph.running.guards import InputSpec, check_inputs, input_spec, why_unguardable
from distill.graph.running.inputs import copied_inputs, input_tensors, map_inputs
from distill.graph.running.intercept import Interception
from distill.graph.running.non_finite import first_non_finite
from distill.graph.sites import source_location
from distill.graph.sizes import (
    Attribute,
    Condition,
    Dimension,
    Formula,
    Size,
    SizeTracer,
    evaluate,
    leaves_of,
)
from distill.graph.speedups.checksums import checksum
from distill.graph.speedups.compiled_blocks import outside_compiler
from distill.graph.speedups.deferred import computed
from distill.graph.speedups.logits import Head, Logits, OwnLoss, finished
from distill.graph.speedups.selection import Speedups, Thresholds, microseconds
from distill.graph.speedups.streams import forked_stream
from distill.graph.teacher import Teacher
from distill.graph.training import TrainingGraph, require_steady, trace

__all__ = [
    "ATTENTION_MAP",
    "ATTENTION_PARTS",
    "CONVOLUTION",
    "FUSED_ATTENTION",
    "OUTPUT",
    "PINNED_DRAWS",
    "PRODUCTS",
    "RESHAPES",
    "RNN_KERNELS",
    "STOCK_ATTENTION",
    "AnyModule",
    "Attribute",
    "Block",
    "BlockKind",
    "Body",
    "Condition",
    "Dimension",
    "Fingerprint",
    "Formula",
    "GraphBuilder",
    "Head",
    "InputSpec",
    "Interception",
    "Keep",
    "KeptOps",
    "Logits",
    "Mark",
    "Model",
    "ModuleCall",
    "Names",
    "Op",
    "OwnLoss",
    "PinnedDraws",
    "Program",
    "RandomState",
    "RecordOptions",
    "Size",
    "SizeTracer",
    "Speedups",
    "Tap",
    "Teacher",
    "Thresholds",
    "TrainingGraph",
    "Value",
    "Variable",
    "after_call",
    "all_modules",
    "arguments_described",
    "attention_arguments",
    "autocast_state",
    "batch_axis_of",
    "before_call",
    "cast_copy",
    "channels_last",
    "check_inputs",
    "checksum",
    "computed",
    "copied_inputs",
    "deep_copy",
    "described",
    "described_by_sibling",
    "distinct_tensors",
    "draws_read_by_python",
    "drop_dead_ops",
    "evaluate",
    "explanation",
    "export_model",
    "find_head",
    "finished",
    "first_input",
    "first_keys",
    "first_non_finite",
    "forked_stream",
    "frozen",
    "generators_of",
    "graph_of",
    "has_bfloat16",
    "has_global_hooks",
    "held_values",
    "in_mode",
    "in_order_of_modules",
    "input_spec",
    "input_tensors",
    "invoke",
    "is_count",
    "is_ordinary",
    "is_pointwise",
    "is_stock",
    "leaves_of",
    "map_inputs",
    "may_skip_layers",
    "microseconds",
    "module_keys",
    "new_flop_counter",
    "numbers_of",
    "outside_compiler",
    "placement_of",
    "preserved_random_state",
    "python_random_state",
    "reaches_control_flow",
    "reads_a_size",
    "record",
    "replaced_forwards",
    "require_steady",
    "rewrite_attributes",
    "rnns_exportable_at_any_length",
    "runnable_copy",
    "same_name_in_siblings",
    "seeded_draws",
    "sharing_copy",
    "sized",
    "source_location",
    "tensor_like",
    "tensors_of",
    "trace",
    "unflattened",
    "user_hook",
    "values_in",
    "why_unguardable",
]
