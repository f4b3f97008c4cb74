"""Measure what pruning each group alone costs in a score, and derive ratios from that."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from tqdm import tqdm

from distill.errors import InputError
from distill.files import write_text
from distill.graph import input_tensors, preserved_random_state
from distill.pruning import amounts
from distill.pruning.amounts import Budget
from distill.pruning.groups import Group
from distill.pruning.json_files import JsonFormat
from distill.pruning.listing import Pruned, table
from distill.pruning.pruner import Amounts, Pruner, PruningOptions

if TYPE_CHECKING:
    from distill.figures import Figure

_FORMAT = JsonFormat(
    name="distill.sensitivity",
    version=1,
    keys=("model", "batches", "baseline", "scores"),
    title="sensitivity file",
    remedy="Restore it from a copy, or delete it to measure again.",
)
RATIOS = (0.25, 0.5, 0.75)
# Of the worst harm: what a group's ratio squared adds, so that harmless groups shrink evenly.
_EVENNESS = 1e-3
# Group -> the share of its channels that went -> the score.
Curves = dict[str, dict[float, float]]


class _Segment(NamedTuple):
    """A piece of one group's curve."""

    harm_per_saving: float
    start: float
    end: float
    group: str


def _segments(name: str, harms: Mapping[float, float], saving: float) -> Iterator[_Segment]:
    """The pieces of the curve's lower convex hull, each steeper than the one before."""
    start = 0.0
    while later := [ratio for ratio in harms if ratio > start]:
        slope, end = min(((harms[x] - harms[start]) / (x - start), x) for x in later)
        yield _Segment(slope / saving, start, end, name)
        start = end


class Sensitivity:
    """A model's scores with each group alone pruned. Print it for a table."""

    def __init__(self, pruner: Pruner, baseline: float, scores: Curves, sign: int) -> None:
        # The score of the whole model, and for each group that of each ratio.
        self.baseline, self.scores = baseline, scores
        self._pruner, self._sign = pruner, sign

    def _harms(self) -> Curves:
        """How much worse the score is: never less at a larger ratio. NaN is worst of all."""
        harms = {
            name: {ratio: self._sign * (self.baseline - curve[ratio]) for ratio in sorted(curve)}
            for name, curve in self.scores.items()
        }
        every = (harm for curve in harms.values() for harm in curve.values())
        worst = max((harm for harm in every if 0 < harm < math.inf), default=1)
        for curve in harms.values():
            finite = (harm if math.isfinite(harm) else 10 * worst for harm in curve.values())
            rising = list(accumulate(finite, max, initial=0.0))
            for ratio, harm in zip([0.0, *curve], rising, strict=True):
                curve[ratio] = harm + _EVENNESS * worst * ratio**2
        return harms

    def _amounts(self, budget: Budget) -> Amounts:
        if not budget.limits:
            raise InputError("Give a budget: flops=, parameters= or both.")
        pruner, harms = self._pruner, self._harms()
        whole, segments = pruner.costs({}), list[_Segment]()
        for group in (x for x in pruner.grouping.groups if x.name in harms):
            left = pruner.costs({group.name: group.parts})
            saving = sum(1 - left[name] / max(whole[name], 1) for name in budget.limits)
            if saving > 0:
                segments += _segments(group.name, harms[group.name], saving)
        segments.sort()

        def growing(level: float) -> Amounts:
            ratios = {}
            for place, (_, start, end, name) in enumerate(segments):
                if (done := level * len(segments) - place) > 0:
                    ratios[name] = start + (end - start) * min(done, 1)
            return partial(pruner.parts, ratios=ratios)

        return pruner.to_budget(budget, growing)

    def ratios(
        self, flops: float | None = None, parameters: float | None = None
    ) -> dict[str, float]:
        """The ratios for `prune` that meet this budget with the least harm, if harms add up."""
        groups = self._pruner.grouping.groups
        parts = self._amounts(Budget(flops, parameters))(groups)
        return {group.name: parts.get(group.name, 0) / group.parts for group in groups}

    def prune(self, flops: float | None = None, parameters: float | None = None) -> Pruned:
        """Prune by those ratios, with the importance that was measured."""
        return self._pruner.prune(self._amounts(Budget(flops, parameters)))

    def __repr__(self) -> str:
        count = max(map(len, self.scores.values()), default=0)
        rows = [["group", *["removed", "score"] * count]]
        for name, curve in self.scores.items():
            cells = [text for x in sorted(curve) for text in (f"{x:.0%}", f"{curve[x]:.4g}")]
            rows.append([name, *cells, *[""] * (2 * count - len(cells))])
        lines = table(rows, range(1, 2 * count + 1))
        return "\n".join([f"The whole model scores {self.baseline:.4g}.", *lines])

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Draw a row for each group, with a dot for each ratio, and save it to any `path`."""
        from distill.figures import Figure  # it takes a second to load

        figure = Figure(8, 1.4 + 0.2 * len(self.scores))
        axes = figure.subplots()
        dots = []
        for row, curve in enumerate(self.scores.values()):
            dots += [(score, row, ratio) for ratio, score in curve.items()]
            line = [self.baseline, *(curve[ratio] for ratio in sorted(curve))]
            axes.plot(line, [row] * len(line), color="0.8", zorder=1)
        scores, rows, ratios = zip(*dots, strict=True)
        drawn = axes.scatter(scores, rows, c=ratios, vmin=0, vmax=1, cmap="viridis_r", zorder=2)
        axes.axvline(self.baseline, color="0.3", linewidth=1)
        axes.set_yticks(range(len(self.scores)), list(self.scores), fontsize=8, parse_math=False)
        axes.set(ylim=(len(self.scores), -1), xlabel="score with this group alone pruned")
        figure.colorbar(
            drawn,
            location="top",
            label="share removed",
            fraction=0.4 / figure.get_figheight(),
            pad=0.01,
            aspect=50,
        )
        return figure.save(path)


def _storage_hash(tensor: Tensor) -> bytes:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    # Through DLPack, since `numpy()` would forbid the storage ever to be resized.
    return xxhash.xxh3_128_digest(np.from_dlpack(whole.cpu()).data)


def _contents(tensors: Sequence[Tensor]) -> bytes:
    """A hash of the tensors. It is part of the file's format."""
    parts = [(_storage_hash(x), x.dtype, x.shape, x.stride(), x.storage_offset()) for x in tensors]
    return xxhash.xxh3_128_digest(repr(parts).encode())


def _fingerprints(pruner: Pruner) -> dict[str, str]:
    """Hashes of the weights, groups and settings; and of the batches, which rank the channels."""
    model, method = pruner.model, pruner.method
    weights = [x.to_dense() for x in (*model.parameters(), *model.buffers())]
    groups = [(group.name, group.parts) for group in pruner.grouping.groups]
    settings = repr((groups, method.scored_by, method.recalibrate)).encode()
    data = [x.detach().to_dense().flatten().clone() for x in input_tensors(pruner.batches)]
    has_loss = repr(method.loss is not None).encode()
    return {
        "model": xxhash.xxh3_128_hexdigest(_contents(weights) + settings),
        "batches": xxhash.xxh3_128_hexdigest(_contents(data) + has_loss),
    }


def _is_score(value: object) -> bool:
    return type(value) in (int, float) or value in ("nan", "inf", "-inf")


class _ScoreFile:
    """The scores so far, kept in a file if there is one."""

    def __init__(self, path: Path | None, pruner: Pruner, baseline: float) -> None:
        self._path, self._baseline = path, baseline
        self._fingerprints = {} if path is None else _fingerprints(pruner)
        # Group -> how many of its parts went -> the score.
        self.scores: dict[str, dict[str, float]] = {}
        if path is not None and path.exists():
            saved = _FORMAT.read(path)
            self._check_same_analysis(path, saved)
            self._take_scores(path, saved["scores"], pruner.grouping.groups)
        self.save()

    def _check_same_analysis(self, path: Path, saved: Mapping[str, Any]) -> None:
        for key, kinds in {"model": (str,), "baseline": (int, float), "scores": (dict,)}.items():
            if type(saved.get(key)) not in kinds:
                raise _FORMAT.damaged(path, f"'{key}' is missing, or of the wrong type")
        if saved["model"] != self._fingerprints["model"]:
            raise InputError(f"'{path}' is of other weights or settings. Name a new file.")
        # The first files of this version do not name their batches.
        if "batches" in saved and saved["batches"] != self._fingerprints["batches"]:
            raise InputError(
                f"'{path}' was measured with other batches or another loss. Give the same, "
                "unshuffled, or name a new file."
            )
        if not math.isclose(saved["baseline"], self._baseline, rel_tol=1e-3):
            raise InputError(
                f"The whole model scored {saved['baseline']:.6g} for '{path}', and "
                f"{self._baseline:.6g} now. Evaluate as then, or name a new file."
            )

    def _take_scores(self, path: Path, scores: Mapping[str, Any], groups: Sequence[Group]) -> None:
        parts = {group.name: group.parts for group in groups}
        for name, curve in scores.items():
            if name not in parts:
                raise _FORMAT.damaged(path, f"the model has no group '{name}'")
            if not isinstance(curve, dict) or not all(map(_is_score, curve.values())):
                raise _FORMAT.damaged(path, f"the scores of '{name}' are not all numbers")
            if wrong := curve.keys() - map(str, range(1, parts[name])):
                fault = f"'{name}' cannot lose {min(wrong)} of its {parts[name]} parts"
                raise _FORMAT.damaged(path, fault)
            self.scores[name] = {lost: float(score) for lost, score in curve.items()}

    def save(self) -> None:
        if self._path is not None:
            scores = {
                name: {lost: x if math.isfinite(x) else repr(x) for lost, x in curve.items()}
                for name, curve in self.scores.items()
            }
            entries = {**self._fingerprints, "baseline": self._baseline, "scores": scores}
            write_text(self._path, _FORMAT.dumps(entries))


def _scored(evaluate: Callable[[Any], Any], model: nn.Module) -> float:
    with preserved_random_state():  # so that each student meets the same draws
        score = evaluate(model.eval())
    try:
        return float(score.detach() if isinstance(score, torch.Tensor) else score)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"evaluate must return one number, not {score!r}.") from error


def _trials(
    pruner: Pruner, ratios: Sequence[float], keys: Sequence[str]
) -> list[tuple[Group, int]]:
    """Each group that the keys mean, with each number of parts that the ratios take from it."""
    everything = pruner.grouping.groups
    amounts.check_keys(everything, dict.fromkeys(keys, ratios[0]))
    names = amounts.by_key(everything, dict.fromkeys(keys, ratios[0]))
    # One checked student first, since a failed check changes the groups.
    pruner.prune(partial(pruner.parts, ratios=dict.fromkeys(names, max(ratios))))
    return [
        (group, lost)
        for group in pruner.grouping.groups
        if group.name in names
        for lost in sorted(
            {amounts.parts_for(group, ratio, pruner.method.multiple) for ratio in ratios} - {0}
        )
    ]


def measure(
    pruner: Pruner,
    evaluate: Callable[[Any], Any],
    ratios: Sequence[float],
    keys: Sequence[str],
    lower_is_better: bool,
    file: Path | None,
    progress: bool,
) -> Sensitivity:
    """`sensitivity`, with a pruner that is already made."""
    trials = _trials(pruner, ratios, keys)
    baseline = _scored(evaluate, pruner.unchecked({}))
    if not math.isfinite(baseline):
        raise InputError(f"evaluate gives {baseline} for the whole model.")
    saved, scores = _ScoreFile(file, pruner, baseline), Curves()
    for group, lost in tqdm(trials, "sensitivity", disable=None if progress else True, leave=False):
        curve = saved.scores.setdefault(group.name, {})
        if str(lost) not in curve:
            curve[str(lost)] = _scored(evaluate, pruner.unchecked({group.name: lost}))
            saved.save()
        scores.setdefault(group.name, {})[lost / group.parts] = curve[str(lost)]
    return Sensitivity(pruner, baseline, scores, -1 if lower_is_better else 1)


def sensitivity(
    model: nn.Module,
    example_inputs: Any,
    evaluate: Callable[[Any], Any],
    *,
    ratios: Sequence[float] = RATIOS,
    groups: str | Sequence[str] = "*",
    lower_is_better: bool = False,
    file: str | Path | None = None,
    progress: bool = True,
    **method: Any,
) -> Sensitivity:
    """Score the model with each group alone pruned by each ratio. `model` stays as it is.

    Args:
        evaluate: Gives a number for a model, which comes in eval mode and may be changed.
        groups: Which to try, named as the keys of `prune`'s ratios are.
        lower_is_better: For a loss or a perplexity.
        file: Keeps each score as it comes. With the same file, a stopped analysis goes on.
        method: `importance`, `batches` and the other ways of picking channels that `prune` takes.
    """
    if not callable(evaluate):
        raise InputError("evaluate is a function that takes a model and returns its score.")
    listed = ratios if isinstance(ratios, Sequence) else ()
    if not sum(amounts.check_ratio(ratio, "A ratio") for ratio in listed):
        raise InputError(f"ratios is a list of shares above 0, such as {list(RATIOS)}.")
    with torch.inference_mode(False):
        pruner = Pruner(model, example_inputs, PruningOptions.of(method | {"progress": progress}))
        keys = [groups] if isinstance(groups, str) else list(groups)
        path = None if file is None else Path(file).expanduser()
        return measure(pruner, evaluate, ratios, keys, lower_is_better, path, progress=progress)
