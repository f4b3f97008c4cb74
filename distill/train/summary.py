"""The lines that say, before the first step, what a run has read."""

from distill import trees
from distill.batch import LABELS
from distill.data.classes import class_names
from distill.train.models import RunModels
from distill.train.spec import RunSpec

_MOST_CLASSES_SHOWN = 10


def summary(spec: RunSpec, models: RunModels) -> str:
    data = spec.batches.data
    sizes = [
        f"{len(samples):,} {split}" if hasattr(samples, "__len__") else f"a stream of {split}"
        for split, samples in data.by_name().items()
    ]
    labels = "" if LABELS in spec.example else ", without labels"
    lines = [f"Data: {', '.join(sizes)} samples{labels}.", f"Task: {spec.task}."]
    if (classes := class_names(data)) is not None:
        more = ", ..." if len(classes) > _MOST_CLASSES_SHOWN else ""
        lines.append(
            f"Classes ({len(classes):,}): {', '.join(classes[:_MOST_CLASSES_SHOWN])}{more}."
        )
    inputs = []
    for role, (model, view) in models.views(spec.example).items():
        for tensor in trees.tensors_in(tuple(spec.task.inputs(model, view)), 0)[:1]:
            inputs.append(f"the {role} gets {list(tensor.shape)}")
    lines.append(f"Input, in the first batch: {', '.join(inputs)}.")
    return "\n".join([*lines, f"Running on {spec.hardware}."])
