"""The dry run: what a run would train, and at what cost."""

from contextlib import suppress
from pathlib import Path

import torch

from distill.errors import InputError, MissingPackage, Unsupported, WriteError
from distill.files import write_text
from distill.graph import frozen, in_mode, preserved_random_state
from distill.train.models import RunModels
from distill.train.spec import RunSpec

_MOST_NAMED = 12
_BATCHES = 4


def _costs(models: RunModels, spec: RunSpec, folder: Path) -> list[str]:
    merged = models.distilled.merged
    args, keywords = models.distilled.call(spec.example)
    trained = {x: name for name, x in merged.named_parameters() if x.requires_grad}
    with in_mode(merged, training=True), spec.hardware.autocast():
        try:
            optimizer = spec.optimizer(list(trained))
            graph = merged.training_graph(*args, optimizer=optimizer, **keywords)
            graph.save(folder / "training_graph.json")
            unreached, table = graph.unreached, f"\n{graph}"
        except Unsupported as error:
            with in_mode(merged, training=False), torch.backends.cudnn.flags(enabled=False):
                loss = merged(*args, **keywords).loss
                gradients = torch.autograd.grad(loss, list(trained), allow_unused=True)
            names = zip(trained.values(), gradients, strict=True)
            unreached, table = [name for name, x in names if x is None], f" not known. {error}"
    more = f" and {len(unreached) - _MOST_NAMED} more" if len(unreached) > _MOST_NAMED else ""
    return [
        f"parameters that no loss reaches: {', '.join(unreached[:_MOST_NAMED]) or 'none'}{more}",
        f"cost of one batch on {spec.hardware}:{table}",
    ]


def _draw(models: RunModels, spec: RunSpec, folder: Path) -> list[str]:
    """Returns what could not be drawn for want of a program."""
    objective = models.distilled
    calls = [
        objective.feeder.inputs(spec.hardware.moved(x)) for x in spec.batches.examples(_BATCHES)
    ]
    with frozen(objective):
        with suppress(InputError):  # no loss is on maps
            figure = objective.merged.feature_maps(*calls[0].args, **calls[0].keywords)
            figure.save(folder / "feature_maps.png")
        with suppress(InputError):  # a batch is too small, or a model has no layers
            objective.merged.similarity(calls).plot(folder / "similarity.png")
    try:
        objective.merged.diagram().save(folder / "diagram.svg")
    except MissingPackage as error:
        objective.merged.diagram().save(folder / "diagram.html")
        return [str(error)]
    return []


def inspect(models: RunModels, spec: RunSpec, folder: Path) -> str:
    """Writes the pictures, the training graph and every variable into `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"Cannot write to output_dir={folder}: {error.strerror}.") from error
    merged = models.distilled.merged
    write_text(folder / "variables.txt", merged.describe("all") + "\n")
    with preserved_random_state():
        parts = [str(merged), *_costs(models, spec, folder), *_draw(models, spec, folder)]
    if models.recipe is not None:
        parts.insert(1, f"The pairs that were matched, as a config:\n{models.recipe}")
    return "\n\n".join([*parts, f"Every variable, the pictures and the graph are in {folder}"])
