"""Training graphs: of a merged program, and of a plain model with its loss."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from distill.arguments import Arguments
from distill.errors import InputError
from distill.graph import (
    Model,
    Speedups,
    Teacher,
    TrainingGraph,
    preserved_random_state,
    require_traceable,
    trace,
)
from distill.merged.input_router import InputRouter
from distill.merged.members import MergedModel, MergedModels
from distill.merged.terms.term import Terms

# A model, its arguments, and its own name of each merged name that is wanted of it.
_ModelRun = tuple[MergedModel, Arguments, dict[str, str]]


def _run(model: Model, arguments: Arguments, names: list[str]) -> tuple[Any, dict[str, Any]]:
    """A model's output and named variables, with no speed-up.

    A store's values, or a guess at a loop, would hold for these inputs only.
    """
    if isinstance(model, Teacher):
        return None, model.run_unoptimized(arguments, names)
    taps, stored = model.resolve(names)
    output, tapped = model.run_plainly(arguments, taps)
    return output, tapped | stored


def of_merged(
    members: MergedModels, router: InputRouter, terms: Terms, arguments: Arguments, optimizer: Any
) -> TrainingGraph:
    """The training graph of a merged program on these arguments."""

    def runs_for(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, list[_ModelRun]]:
        inputs = router.inputs(args, keywords)
        names, loss_inputs = router.needed(terms.active(), inputs)
        return loss_inputs, [
            (member, member.feed(inputs) if member.feed else router.student_arguments(inputs), taps)
            for member, taps in members.wanted(names).items()
            if taps
        ]

    def loss_of(*args: Any, **keywords: Any) -> Tensor:
        (loss_inputs, runs), variables = runs_for(args, keywords), dict[str, Any]()
        for member, model_args, names in runs:
            values = _run(member.model, model_args, list(names.values()))[1]
            variables |= {name: values[local_name] for name, local_name in names.items()}
        return terms.weighted(variables, loss_inputs, None).loss

    if not terms.active():
        raise InputError("A training graph needs a loss. Call add_loss first.")
    with preserved_random_state():
        for member, model_args, _ in runs_for(*arguments)[1]:
            require_traceable(member.model, model_args)
    student = members.student.model.module
    models = {"student": ("", student), "losses": ("terms.", terms)}
    models |= {x.prefix.rstrip("_."): (x.prefix, x.model.module) for x in members.teachers}
    graph = trace(loss_of, arguments, nn.ModuleList([student, terms]), models, optimizer)
    graph.after_step = terms.counter.tick
    return graph


def training_graph(
    model: nn.Module,
    loss: Callable[..., Tensor],
    /,
    *inputs: Any,
    target: Any = None,
    optimizer: Any = "sgd",
    **keywords: Any,
) -> TrainingGraph:
    """One step of a plain model. Its loss is `loss(output, target)`, or without one `loss(output)`.

    `run` then takes the inputs and `target=` as they are given here.
    """
    if not isinstance(model, nn.Module) or not callable(loss) or isinstance(loss, type):
        raise InputError("training_graph takes a model, its loss function, and then the inputs.")
    no_speedups = Speedups.of(optimize=False, compile=False)
    recorded = Model(model, "the model", (inputs, keywords), debug=False, speedups=no_speedups)
    require_traceable(recorded, (inputs, keywords))

    def loss_of(*args: Any, **step_keywords: Any) -> Tensor:
        targets = [step_keywords.pop("target")] if "target" in step_keywords else []
        return loss(_run(recorded, (args, step_keywords), [])[0], *targets)

    arguments = inputs, keywords | ({} if target is None else {"target": target})
    models = {"model": ("", model)} | (
        {"losses": ("loss.", loss)} if isinstance(loss, nn.Module) else {}
    )
    return trace(
        loss_of, arguments, nn.ModuleList(x for _, x in models.values()), models, optimizer
    )
