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
    """The linear CKA of two models' layers: `matrix[i, j]` is of `student[i]` and `teacher[j]`."""

    student: list[str]
    teacher: list[str]
    matrix: Tensor

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Draw the matrix as a heat map, and save it to any `path`."""
        figure = _figure(3.5 + 0.3 * len(self.teacher), 2.2 + 0.3 * len(self.student))
        axes = figure.subplots()
        figure.colorbar(axes.imshow(self.matrix.numpy(), vmin=0, vmax=1, cmap="magma"), label="CKA")
        text: dict[str, Any] = {"fontsize": 8, "parse_math": False}
        axes.set_xticks(range(len(self.teacher)), self.teacher, rotation=45, ha="right", **text)
        axes.set_yticks(range(len(self.student)), self.student, **text)
        axes.set(xlabel="teacher", ylabel="student")
        return figure.save(path)


def energy(features: object, variable: Variable) -> Tensor | None:
    """Where a map's or a sequence's features are large, as `[samples, height, width]` in 0 to 1."""
    layout = variable.layout
    if not isinstance(features, Tensor) or layout.features is None or layout.axes[0] != "b":
        return None
    maps = features[:_SAMPLES_SHOWN].detach().float().square().mean(layout.features).cpu()
    extras = layout.before + layout.after
    if layout.grid is not None and maps.shape[1] == extras + layout.grid[0] * layout.grid[1]:
        maps = maps[:, layout.before : maps.shape[1] - layout.after].unflatten(1, layout.grid)
    if maps.ndim not in (2, 3):
        return None
    maps = maps.reshape(len(maps), -1, maps.shape[-1])
    low, high = maps.amin((1, 2), keepdim=True), maps.amax((1, 2), keepdim=True)
    return ((maps - low) / (high - low)).nan_to_num()


def paired_maps(terms: Sequence[Term], variables: Mapping[str, Variable]) -> dict[str, list[str]]:
    """Each term that compares two maps or sequences, with their merged names."""
    ends = {term.name: term.all_links()[0].ends for term in terms}
    pairs = {name: [*x.student[:1], *x.teacher[:1]] for name, x in ends.items() if x.teacher}
    return {
        title: names
        for title, names in pairs.items()
        if all(name in variables and len(variables[name].shape) > 2 for name in names)
    }


def feature_maps(
    pairs: Mapping[str, list[str]], values: Mapping[str, Any], variables: Mapping[str, Variable]
) -> "Figure":
    """A figure with a row for each term: each sample's teacher map, then its student map."""
    drawn = {}
    for title, names in pairs.items():
        energies = [energy(values[name], variables[name]) for name in names[::-1]]
        if len(maps := [x for x in energies if x is not None]) == 2:
            drawn[title] = maps
    if not drawn:
        raise InputError("No loss compares maps or sequences, so there is nothing to draw.")
    count = 2 * min(len(sides[0]) for sides in drawn.values())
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
