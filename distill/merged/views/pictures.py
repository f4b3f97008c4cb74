"""Pictures of what the models compute: which layers are alike, and paired feature maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from distill.errors import InputError
from distill.graph import Variable
from distill.merged.terms.term import Term

if TYPE_CHECKING:
    from distill.figures import Figure

_SAMPLES_SHOWN = 4


def _figure(width: float, height: float) -> "Figure":
    from distill.figures import Figure  # it takes a second to load

    return Figure(width, height)


@dataclass(frozen=True)
class Similarity:
    """Linear CKA: `matrix[i, j]` is of `student[i]` and `teacher[j]`."""

    student: list[str]
    teacher: list[str]
    matrix: Tensor

    def plot(self, path: str | Path | None = None) -> "Figure":
        figure = _figure(3.5 + 0.3 * len(self.teacher), 2.2 + 0.3 * len(self.student))
        axes = figure.subplots()
        figure.colorbar(axes.imshow(self.matrix.numpy(), vmin=0, vmax=1, cmap="magma"), label="CKA")
        text: dict[str, Any] = {"fontsize": 8, "parse_math": False}
        axes.set_xticks(range(len(self.teacher)), self.teacher, rotation=45, ha="right", **text)
        axes.set_yticks(range(len(self.student)), self.student, **text)
        axes.set(xlabel="teacher", ylabel="student")
        return figure.save(path)


def energy(features: Any, variable: Variable) -> Tensor | None:
    """`[samples, height, width]` from 0 to 1: where in a map or a sequence features are large."""
    layout = variable.layout
    if not isinstance(features, Tensor) or layout.features is None or layout.axes[0] != "b":
        return None
    found = features[:_SAMPLES_SHOWN].detach().float().square().mean(layout.features).cpu()
    extras = layout.before + layout.after
    if layout.grid is not None and found.shape[1] == extras + layout.grid[0] * layout.grid[1]:
        found = found[:, layout.before : found.shape[1] - layout.after].unflatten(1, layout.grid)
    if found.ndim not in (2, 3):
        return None
    found = found.reshape(len(found), -1, found.shape[-1])
    low, high = found.amin((1, 2), True), found.amax((1, 2), True)
    return ((found - low) / (high - low)).nan_to_num()


def paired_maps(terms: Sequence[Term], variables: Mapping[str, Variable]) -> dict[str, list[str]]:
    """Each term that compares two maps or sequences, with their merged names."""
    ends = {term.name: term.all_links()[0].ends for term in terms}
    pairs = {name: [*x.student[:1], *x.teacher[:1]] for name, x in ends.items() if x.teacher}
    return {
        title: own
        for title, own in pairs.items()
        if all(name in variables and len(variables[name].shape) > 2 for name in own)
    }


def feature_maps(
    pairs: Mapping[str, list[str]], values: Mapping[str, Any], variables: Mapping[str, Variable]
) -> "Figure":
    """A row for each term: the teacher's map of each sample, and beside it the student's."""
    rows = {
        x: [energy(values[name], variables[name]) for name in own[::-1]] for x, own in pairs.items()
    }
    drawn = {x: [each for each in own if each is not None] for x, own in rows.items()}
    drawn = {title: own for title, own in drawn.items() if len(own) == 2}
    if not drawn:
        raise InputError("No loss compares maps or sequences, so there is nothing to draw.")
    count = 2 * min(len(own[0]) for own in drawn.values())
    figure = _figure(0.6 + 1.1 * count, 0.4 + 1.1 * len(drawn))
    for row, (title, sides) in zip(
        figure.subplots(len(drawn), count, squeeze=False), drawn.items(), strict=True
    ):
        row[0].set_ylabel(title, fontsize=8, parse_math=False)
        for column, axes in enumerate(row):
            axes.imshow(sides[column % 2][column // 2].numpy(), aspect="auto", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
    for column, axes in enumerate(figure.axes[:count]):
        axes.set_title(f"{('teacher', 'student')[column % 2]} {column // 2}", fontsize=8)
    return figure
