"""What changes in the student for one stage, or for the length of a run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from distill.errors import ConfigError
from distill.patterns import select
from distill.train.objective import Objective
from distill.train.settings import Stage


@contextmanager
def in_stage(objective: Objective, stage: Stage, name: str) -> Iterator[None]:
    """Train mode with the stage's terms and parts. A frozen BatchNorm keeps its statistics."""
    named, where = dict(objective.model.named_parameters()), f"stages.{name}"
    trains = select(stage.train, list(named), where) - select(stage.freeze, list(named), where)
    held = [x for key, x in named.items() if key not in trains and x.requires_grad]
    terms = objective.merged.terms.all()
    wanted = {term.name for term in terms}
    if objective.feeder.has_teachers and terms:
        wanted = select(stage.losses, sorted(wanted), where)
    idle = [term for term in terms if term.active and term.name not in wanted]
    with ExitStack() as undo:
        for parameter in held:
            undo.callback(parameter.requires_grad_(False).requires_grad_)
        for term in idle:
            term.active = False
            undo.callback(setattr, term, "active", True)
        objective.train()
        for norm in objective.model.modules():
            affine = list(norm.parameters()) if hasattr(norm, "running_mean") else []
            if affine and not any(parameter.requires_grad for parameter in affine):
                norm.eval()
        yield


@contextmanager
def _statistics_kept(module: nn.Module) -> Iterator[None]:
    """The second pass must not count its batch again."""
    norms = [x for x in module.modules() if getattr(x, "running_mean", None) is not None]
    kept = [(norm, dict(norm._buffers)) for norm in norms]
    for norm, buffers in kept:
        norm._buffers.update({key: x.clone() for key, x in buffers.items() if x is not None})
    try:
        yield
    finally:
        for norm, buffers in kept:
            norm._buffers.update(buffers)


@contextmanager
def recomputing(model: nn.Module, patterns: Sequence[str]) -> Iterator[None]:
    """Activation checkpointing on the outermost modules that the patterns match."""
    modules = dict(model.named_modules())
    names = select(patterns, list(modules)[1:], "trainer.recompute")
    with ExitStack() as undo:
        for name in (name for name in names if name.rpartition(".")[0] not in names):
            module = modules[name]
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                raise ConfigError(f"'{name}' in trainer.recompute is a list. Write '{name}.*'.")
            if "forward" in vars(module):
                undo.callback(setattr, module, "forward", module.forward)
            else:
                undo.callback(vars(module).pop, "forward")
            contexts = partial(lambda block: (nullcontext(), _statistics_kept(block)), module)
            vars(module)["forward"] = partial(
                checkpoint, module.forward, use_reentrant=False, context_fn=contexts
            )
        yield
