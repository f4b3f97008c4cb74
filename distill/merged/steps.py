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
    require_steady,
    trace,
)
from distill.merged.input_router import InputRouter
from distill.merged.members import Member, Members
from distill.merged.terms.term import Terms


def _run(model: Model, arguments: Arguments, names: list[str]) -> tuple[Any, dict[str, Any]]:
    """With no speed-up: a store's values, or a guess at a loop, hold for these inputs only."""
    if isinstance(model, Teacher):
        return None, model.run_as_written(arguments, names)
    taps, stored = model.resolve(names)
    output, found = model.run_plainly(arguments, taps)
    return output, found | stored


def of_merged(
    members: Members, router: InputRouter, terms: Terms, arguments: Arguments, optimizer: Any
) -> TrainingGraph:
    def wanted(*args: Any, **keywords: Any) -> tuple[Any, list[tuple[Member, Arguments, Any]]]:
        inputs = router.inputs(args, keywords)
        names, given = router.needed(terms.active(), inputs)
        each = [(x, own) for x, own in members.wanted(names).items() if own]
        return given, [
            (x, x.feed(inputs) if x.feed else router.students(inputs), own) for x, own in each
        ]

    def loss_of(*args: Any, **keywords: Any) -> Tensor:
        (given, models), found = wanted(*args, **keywords), dict[str, Any]()
        for member, own_arguments, names in models:
            values = _run(member.model, own_arguments, list(names.values()))[1]
            found |= {name: values[own] for name, own in names.items()}
        return terms.weighted(found, given, None).loss

    if not terms.active():
        raise InputError("A training graph needs a loss. Call add_loss first.")
    with preserved_random_state():
        for member, own_arguments, _ in wanted(*arguments[0], **arguments[1])[1]:
            require_steady(member.model, own_arguments)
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
    own = Model(model, "the model", (inputs, keywords), False, Speedups.of(False, False))
    require_steady(own, (inputs, keywords))

    def loss_of(*args: Any, **given: Any) -> Tensor:
        wanted = [given.pop("target")] if "target" in given else []
        return loss(_run(own, (args, given), [])[0], *wanted)

    arguments = inputs, keywords | ({} if target is None else {"target": target})
    models = {"model": ("", model)} | (
        {"losses": ("loss.", loss)} if isinstance(loss, nn.Module) else {}
    )
    return trace(
        loss_of, arguments, nn.ModuleList(x for _, x in models.values()), models, optimizer
    )
