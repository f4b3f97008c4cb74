"""Record a model as a program, name its variables, and run it copied or live.

The rest of the package imports only the names below. Every use of PyTorch's private API is inside.
"""

# ruff: noqa: F401, I001

# A student or a teacher inside a merged program
from distill.graph.model import Model
from distill.graph.teacher import Teacher

# A recording: making one, and what it holds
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
from distill.graph.recording.record import record
from distill.graph.recording.recorder import RecordOptions

# Variables by name, and what their axes are
from distill.graph.hooks import OUTPUT, first_keys, module_keys
from distill.graph.naming.names import Names, Variable
from distill.graph.naming.rows import batch_axis_of, unflattened
from distill.graph.naming.siblings import (
    described_by_sibling,
    in_order_of_modules,
    may_skip_layers,
    same_name_in_siblings,
)

# What is known of PyTorch's ops
from distill.graph.flops import new_flop_counter
from distill.graph.naming.axes import CONVOLUTION, PRODUCTS, RESHAPES
from distill.graph.operators import is_pointwise, is_stock, reads_a_size
from distill.graph.ops.attention import (
    ATTENTION_MAP,
    ATTENTION_PARTS,
    FUSED_ATTENTION,
    STOCK_ATTENTION,
    attention_arguments,
)
from distill.graph.ops.recurrent import RNN_KERNELS

# Choosing some of a recording's ops, hashing them, and copying them into an fx graph
from distill.graph.passes.drop_dead_ops import KeepGuards, KeptOps, drop_dead_ops
from distill.graph.passes.fingerprint import Fingerprint
from distill.graph.running.copy import GraphBuilder, graph_of, invoke
from distill.graph.running.export import export_model

# A call's inputs: their tensors, copies of them, and the guards on them
from distill.graph.recording.record import distinct_tensors
from distill.graph.recording.tracker import is_ordinary
from distill.graph.running.guards import InputSpec, check_inputs, input_spec, why_unguardable
from distill.graph.running.inputs import copied_inputs, input_tensors, map_inputs

# Hooks that last for one run, and the user's
from distill.graph.hooks import (
    after_call,
    before_call,
    first_input,
    has_global_hooks,
    replaced_forwards,
    user_hook,
)

# The modes that a model runs in
from distill.graph.modes import all_modules, autocast_state, frozen, has_bfloat16, in_mode
from distill.graph.private import integer_product, rnns_exportable_at_any_length

# Random numbers: saving their state, and making draws repeatable
from distill.graph.modes import RandomState, preserved_random_state
from distill.graph.running.draws import (
    PINNED_DRAWS,
    PinnedDraws,
    draws_read_by_python,
    generators_of,
    python_random_state,
    seeded_draws,
)

# Speed-ups: which are taken, logits that are computed late, and their tools
from distill.graph.passes.fold_weights import channels_last
from distill.graph.speedups.checksums import Checksums, WeightsWatch
from distill.graph.speedups.compiled_blocks import outside_compiler
from distill.graph.speedups.deferred import materialize
from distill.graph.speedups.logits import Head, Logits, DeferredCrossEntropy, apply_row_steps
from distill.graph.speedups.selection import Speedups, Thresholds
from distill.graph.speedups.streams import forked_stream
from distill.graph.speedups.transfers import to_device, to_host
from distill.graph.private import assert_on_device

# A model's attributes, and copies of a model
from distill.graph.attributes import (
    AnyModule,
    cast_copy,
    deep_copy,
    attribute_values,
    is_count,
    rewrite_attributes,
    runnable_copy,
    sharing_copy,
    tensor_like,
    tensors_of,
)
from distill.graph.modes import numeric_attributes

# For pruning: sizes traced through Python, and a run with some ops replaced
from distill.graph.running.intercept import Interception
from distill.graph.sizes import (
    SizeAttribute,
    SizeCondition,
    Dimension,
    Formula,
    Size,
    SizeTracer,
    evaluate_formula,
    leaves_of,
)

# The training graph
from distill.graph.training import TrainingGraph, require_traceable, trace

# Values and failures in words
from distill.graph.describe import describe_arguments, describe_value, placement_of, describe_shape
from distill.graph.running.failures import explain_error
from distill.graph.running.non_finite import first_non_finite
from distill.graph.sites import source_location
