"""What a teacher's values depend on, beside its inputs."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
import xxhash
from torch import nn

from distill.graph import attributes, modes, trees
from distill.graph.faster.contents import contents_of
from distill.graph.program import Op, Program, Value

# Where a model came from makes no difference to it.
_IDLE = ("name_or_path", "_commit_hash")
_SIZES = ("shape", "size", "len", "numel")


def of_code(model: nn.Module) -> bytes:
    """Its classes' code and its plain attributes. It must be in eval mode."""
    kinds = [type(module) for module in model.modules()]
    codes = [getattr(kind.forward, "__code__", None) for kind in dict.fromkeys(kinds)]
    code = [(x.co_code, list(filter(trees.is_plain, x.co_consts))) for x in codes if x]
    held = attributes.held(model).items()
    plain = [(path, x) for path, x in held if trees.is_plain(x) and not path.endswith(_IDLE)]
    versions = torch.__version__, sys.version_info[:2]
    text = repr(([kind.__qualname__ for kind in kinds], code, plain, versions))
    return xxhash.xxh3_128_digest(text.encode())


def weights_of(model: nn.Module, program: Program) -> list[torch.Tensor]:
    loose = (value.stored for value in program.stored if value.stored is not None)
    return list({id(x): x for x in chain(model.parameters(), model.buffers(), loose)}.values())


def of_moment(weights: list[torch.Tensor]) -> bytes:
    """Its weights as they are now, and the precision that it would compute in."""
    devices = {weight.device.type for weight in weights[:1]}
    backends: Any = torch.backends
    own = (
        (backends.cuda.matmul, backends.cudnn.conv)
        if "cuda" in devices
        else (backends.mkldnn.matmul,)
    )
    kernels = [each.fp32_precision for each in own]
    ambient = devices, modes.autocast_state(), torch.get_default_dtype(), kernels
    return contents_of(weights) + repr(ambient).encode()


def decides_by_values(program: Program, ops: Iterable[Op]) -> bool:
    """Whether its Python reads an activation, so that one sample may pick another's path."""
    computed: set[Value] = {
        x for x in (*program.body.inputs, *program.stored) if x.dtype.is_floating_point
    }
    needed = set(ops)
    for op in (step for step in program.body.walk() if isinstance(step, Op) and step in needed):
        if not computed.isdisjoint(op.reads):
            is_read = op.guard is not None and not op.guard.of_length and op.name not in _SIZES
            if op.bodies or is_read:
                return True
            computed.update(op.results)
    return False
