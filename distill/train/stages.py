"""What changes in the student for one stage, or for the length of a run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from distill.errors import ConfigError
from distill.merged import Merged
from distill.patterns import select
from distill.train.programs import Program
from distill.train.settings import Stage


@contextmanager
def in_stage(program: Program, stage: Stage, name: str) -> Iterator[None]:
    """Train mode with the stage's terms and parts. A frozen BatchNorm keeps its statistics."""
    named, where = dict(program.model.named_parameters()), f"stages.{name}"
    trains = select(stage.train, list(named), where) - select(stage.freeze, list(named), where)
    held = [x for key, x in named.items() if key not in trains and x.requires_grad]
    terms = program.trained.terms.all() if isinstance(program.trained, Merged) else []
    wanted = select(stage.losses, [term.name for term in terms], where) if terms else set()
    idle = [term for term in terms if term.active and term.name not in wanted]
    with ExitStack() as undo:
        for parameter in held:
            undo.callback(parameter.requires_grad_(False).requires_grad_)
        for term in idle:
            term.active = False
            undo.callback(setattr, term, "active", True)
        program.train()
        for norm in program.model.modules():
            own = list(norm.parameters()) if hasattr(norm, "running_mean") else []
            if own and not any(parameter.requires_grad for parameter in own):
                norm.eval()
        yield


@contextmanager
def _statistics_kept(module: nn.Module) -> Iterator[None]:
    """The second pass must not count its batch again."""
    norms = [x for x in module.modules() if getattr(x, "running_mean", None) is not None]
    own = [(norm, dict(norm._buffers)) for norm in norms]
    for norm, buffers in own:
        norm._buffers.update({key: x.clone() for key, x in buffers.items() if x is not None})
    try:
        yield
    finally:
        for norm, buffers in own:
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
            own = vars(module).get("forward")
            undo.callback(
                *(
                    (vars(module).pop, "forward")
                    if own is None
                    else (setattr, module, "forward", own)
                )
            )
            contexts = partial(lambda each: (nullcontext(), _statistics_kept(each)), module)
            vars(module)["forward"] = partial(
                checkpoint, module.forward, use_reentrant=False, context_fn=contexts
            )
        yield
