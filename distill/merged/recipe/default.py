"""The default recipe: which loss, weight and mask each proposed pair gets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from distill import trees
from distill.batch import LABELS
from distill.errors import InputError
from distill.graph import (
    Variable,
    distinct_tensors,
    unflattened,
    values_in,
)
from distill.losses import KD, MSE, ModelLoss
from distill.matching import tokens
from distill.matching.pairs import Proposal
from distill.matching.survey import Survey, family
from distill.merged.members import MergedModel, MergedModels
from distill.merged.recipe.listing import Entry
from distill.merged.recipe.proposing import TeacherMatch, fits
from distill.merged.terms.links import ANY, KNOWN
from distill.routing import Signature
from distill.schedules import Cosine, is_number
from distill.tasks import BaseTask, OutputPair, OutputTerm

# The influence of each role's terms together, chosen on validation data. Under Adam only their
# ratios matter; their size suits SGD at its usual rates. The task loss is not balanced.
_INFLUENCE = {"hint": 8.0, "memory": 1.0, "features": 2.0, "output": 4.0}
_TASK_WEIGHT = 0.5
# Beside a language model's KD, the other terms get this much of their usual influence.
_BESIDE_TOKENS = 0.1
# The inputs under which Hugging Face models take their masks.
_MASKS = "attention_mask", "decoder_attention_mask"


def _has_a_row_for_each_token(variable: Variable) -> bool:
    source = unflattened(variable)
    return source is not None and len(source.shape) == 3 and source.shape[1] > 1


class Masks:
    """Gives each variable the mask of the input that its positions come from."""

    def __init__(self, survey: Survey, inputs: Mapping[str, Any], mask: str | None) -> None:
        masks = [name for name in _MASKS if isinstance(inputs.get(name), Tensor)]
        masks = [name for name in masks if inputs[name].ndim == 2]
        self.name = mask or next(iter(masks), None)
        self._others = [name for name in masks if name != self.name]
        sequences = [group for group in survey.groups if group.family == "sequence"]
        lasts = (group.variables[-1] for group in sequences or survey.groups)
        origins = [last.origin for last in lasts if last.origin is not None]
        example, padding = distinct_tensors(survey.model.example), inputs.get(self.name or "")
        # A decoder that is given no tokens makes them from its labels, which also mark its padding.
        labels = inputs.get(LABELS) if _MASKS[1] not in inputs else None
        is_tokens = (
            isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()
        )
        self._decoded = next((i for i, x in enumerate(example) if is_tokens and x is labels), -1)
        if isinstance(padding, Tensor):
            origins = [
                x for x in origins if example[x].shape[: padding.ndim] == padding.shape
            ] or origins
        self._origin = origins[-1 if self.name == _MASKS[1] else 0] if origins else None

    def of(self, variable: Variable) -> dict[str, str]:
        origin = variable.origin
        if origin == self._decoded and len(variable.shape) == 3:
            return {"mask": LABELS + KNOWN}
        if self.name is None:
            return {}
        is_pooled = len(variable.shape) < 3 or family(variable) == "vector"
        if is_pooled and not _has_a_row_for_each_token(variable):
            return {"mask": self.name + ANY}
        if self._origin in (None, origin):
            return {"mask": self.name}
        return {"mask": self._others[0] if self._others else self.name + ANY}


def _model_loss(survey: Survey, target: str) -> ModelLoss | None:
    """For a model that takes the target itself: one from Hugging Face, or a detector."""
    model, ending = survey.model, survey.ending
    if target not in Signature.of(model.module).names:
        return None
    output = model.names.program.calls[-1].output
    shell, values = (
        output.shell if isinstance(output, trees.Composite) else output,
        values_in(output),
    )
    has_field = hasattr(shell, "loss") or "loss" in (trees.parts_of(output) or {})
    # Boxes in eval mode, and losses in train mode.
    detects = isinstance(output, list) and all(isinstance(image, dict) for image in output)
    if not (has_field or detects or (values and not values[0].shape)):
        return None
    is_causal = type(shell).__name__.startswith("CausalLM")
    return ModelLoss(
        shift=int(is_causal and bool(ending and tokens.predicts_tokens(model, ending.variable)))
    )


def _task_entry(survey: Survey, masks: Masks, target: str, task: BaseTask) -> Entry:
    """The term that trains a model on its labels."""
    options: dict[str, Any] = {"target": target}
    if task.prefers_model_loss and (model_loss := _model_loss(survey, target)) is not None:
        return Entry("task", model_loss, "output", "the student's own loss", options)
    ending = survey.ending
    loss = (task.given_sigmoid() if ending and ending.kind == "sigmoid" else task).loss()
    if loss is None:
        raise InputError(f"The task {task.name} has no loss() to learn '{target}' with.")
    if ending is None:
        raise InputError(
            f"The student returns no tensor to compare with '{target}'. Leave the labels out, "
            "or attach losses of your own."
        )
    name = ending.variable.name if task.loss_takes_logits else next(iter(survey.endings))
    if "mask" in Signature.of(loss).names:
        options |= masks.of(ending.variable)
        if task.outputs_by_position:
            options["mask"] = masks.name
    return Entry("task", loss, name, "the labels", options)


def _is_on_tokens(members: MergedModels, pair: Proposal) -> bool:
    return pair.role == "output" and tokens.predicts_tokens(members.student.model, pair.student)


def _output_pair(
    members: MergedModels, teacher: MergedModel, pair: Proposal, labelled: bool
) -> OutputPair:
    output = pair.student
    has_features = len(output.shape) > 1
    return OutputPair(
        name=output.name,
        width=output.shape[output.layout.features or -1] if has_features else 1,
        kinds=frozenset(pair.kinds if has_features else {"values"}),
        same_classes=has_features and fits(members, teacher, KD(), output, pair.teacher),
        predicts_tokens=_is_on_tokens(members, pair),
        labelled=labelled,
    )


def _shares(members: MergedModels, matches: Sequence[TeacherMatch], weights: Any) -> list[float]:
    keys = [member.key for member in members.teachers]
    weights = dict.fromkeys(keys, 1.0) if weights is None else weights
    known = isinstance(weights, Mapping) and set(weights) == set(keys)
    if (
        not known
        or not all(is_number(x) and x >= 0 for x in weights.values())
        or (keys and not sum(weights.values()))
    ):
        raise InputError(f"teacher_weights needs a number from 0 for each of the teachers {keys}.")
    parts = [weights[match.teacher.key] for match in matches]
    return [weight / sum(parts) for weight in parts]


def _distillation_entries(
    members: MergedModels,
    match: TeacherMatch,
    share: float,
    masks: Masks,
    task: BaseTask,
    target: str | None,
    fades: bool,
) -> Iterator[Entry]:
    """The terms between the student and one teacher, whose part of the whole is `share`."""
    teacher, roles = match.teacher, [pair.role for pair in match.proposals]
    variable_prefix, name_prefix = "", ""
    if len(members.teachers) > 1:
        variable_prefix, name_prefix = teacher.prefix, f"{teacher.key}_"
    has_tokens = any(_is_on_tokens(members, pair) for pair in match.proposals)
    for index, pair in enumerate(match.proposals):
        is_inner, place = pair.role in ("hint", "memory"), roles[: index + 1].count(pair.role)
        options: dict[str, Any] = {"teacher": variable_prefix + pair.teacher.name}
        options |= masks.of(pair.student)
        adapter = {}
        if pair.role == "output":
            terms = task.output_terms(_output_pair(members, teacher, pair, target is not None))
            if target is not None and task.output_mask is not None:
                options["mask"] = target + task.output_mask
        else:
            terms = [OutputTerm(pair.role, MSE())]
            origins = teacher.origins
            is_cut = origins and origins.between(pair.student, pair.teacher) is not None
            if len(pair.student.shape) > 1 and not is_cut:
                adapter = {"adapter": "linear"}
        for term in terms:
            scale = (_BESIDE_TOKENS if has_tokens else 1) / roles.count(pair.role)
            influence = _INFLUENCE[pair.role] * (scale if term.balance else 1)
            weight = float(f"{share * term.share * influence:.3g}")
            weighting = {
                # Hints help most early on, and in the end only hold the student back.
                "weight": Cosine(2 * weight, 0.0) if fades and is_inner else weight,
                "balance": term.balance,
            }
            suffix = f"_{place}" if is_inner or place > 1 else ""
            name = name_prefix + term.name + suffix
            arguments = options | weighting | adapter
            yield Entry(name, term.loss, pair.student.name, pair.reason, arguments)


def default_entries(
    members: MergedModels,
    survey: Survey,
    matches: Sequence[TeacherMatch],
    masks: Masks,
    task: BaseTask,
    target: str | None,
    teacher_weights: Any,
    fades: bool,
) -> list[Entry]:
    """The recipe's terms. `fades` says that the run's length is known, so weights can follow it."""
    entries = []
    if target is not None:
        entry = _task_entry(survey, masks, target, task)
        # Alone, with no teacher beside it, the term keeps the scale that its loss has.
        weight = _TASK_WEIGHT if matches else 1.0
        entries.append(replace(entry, more=entry.more | {"weight": weight}))
    for match, share in zip(matches, _shares(members, matches, teacher_weights), strict=True):
        if share:
            entries += _distillation_entries(members, match, share, masks, task, target, fades)
    return entries
