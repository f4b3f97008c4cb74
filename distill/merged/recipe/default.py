"""The default recipe: which loss, weight and mask each proposed pair gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from distill import trees
from distill.errors import InputError
from distill.graph import (
    CallArgs,
    Variable,
    distinct_tensors,
    frozen,
    preserved_random_state,
    unflattened,
    values_in,
)
from distill.losses import KD, MSE, Loss, ModelLoss, Task
from distill.matching import tokens
from distill.matching.pairs import Proposal
from distill.matching.survey import Survey, family
from distill.merged.inputs import Signature, name_inputs
from distill.merged.members import Member, Members
from distill.merged.recipe.listing import Entry, Pairs
from distill.merged.recipe.proposing import Match, fits, propose, similarity
from distill.merged.terms.links import ANY, KNOWN, NEXT
from distill.merged.views.pictures import Similarity
from distill.schedules import Cosine, is_number

# The influence of each role's terms together, chosen on validation data. Under Adam only their
# ratios matter; their size suits SGD at its usual rates. The task loss is not balanced.
_INFLUENCE = {"hint": 8.0, "memory": 1.0, "features": 2.0, "output": 4.0}
_TASK_WEIGHT = 0.5
_TEMPERATURE = 2.0
# KD's part of the output's influence, where MSE has the rest.
_KD_SHARE = 0.75
# Beside a language model's KD, the other terms get this much of their usual influence.
_BESIDE_TOKENS = 0.1
# The inputs under which Hugging Face models take their masks.
_MASKS = "attention_mask", "decoder_attention_mask"
_LABELS = "labels"


def _has_a_row_for_each_token(variable: Variable) -> bool:
    source = unflattened(variable)
    return source is not None and len(source.shape) == 3 and source.shape[1] > 1


class _Masks:
    """Gives each variable the mask of the input that its positions come from."""

    def __init__(self, survey: Survey, inputs: Mapping[str, Any], mask: str | None) -> None:
        given = [name for name in _MASKS if isinstance(inputs.get(name), Tensor)]
        given = [name for name in given if inputs[name].ndim == 2]
        self.name = mask or next(iter(given), None)
        self._others = [name for name in given if name != self.name]
        sequences = [group for group in survey.groups if group.family == "sequence"]
        lasts = (group.variables[-1] for group in sequences or survey.groups)
        origins = [last.origin for last in lasts if last.origin is not None]
        example, own = distinct_tensors(survey.model.example), inputs.get(self.name or "")
        # A decoder that is given no tokens makes them from its labels, which also mark its padding.
        labels = inputs.get(_LABELS) if _MASKS[1] not in inputs else None
        is_tokens = (
            isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()
        )
        self._decoded = next((i for i, x in enumerate(example) if is_tokens and x is labels), -1)
        if isinstance(own, Tensor):
            origins = [x for x in origins if example[x].shape[: own.ndim] == own.shape] or origins
        self._origin = origins[-1 if self.name == _MASKS[1] else 0] if origins else None

    def of(self, variable: Variable) -> dict[str, str]:
        origin = variable.origin
        if origin == self._decoded and len(variable.shape) == 3:
            return {"mask": _LABELS + KNOWN}
        if self.name is None:
            return {}
        is_pooled = len(variable.shape) < 3 or family(variable) == "vector"
        if is_pooled and not _has_a_row_for_each_token(variable):
            return {"mask": self.name + ANY}
        if self._origin in (None, origin):
            return {"mask": self.name}
        return {"mask": self._others[0] if self._others else self.name + ANY}


def _own_loss(survey: Survey, target: str) -> ModelLoss | None:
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
    detects = isinstance(output, list) and all(isinstance(each, dict) for each in output)
    if not (has_field or detects or (values and not values[0].shape)):
        return None
    is_causal = type(shell).__name__.startswith("CausalLM")
    return ModelLoss(
        shift=int(is_causal and bool(ending and tokens.predicts_tokens(model, ending.variable)))
    )


def _task_entry(survey: Survey, masks: _Masks, target: str, task: str) -> Entry:
    loss, ending = Task(task), survey.ending
    if task in ("auto", "language_model") and (own := _own_loss(survey, target)) is not None:
        return Entry(
            "task",
            own,
            "output",
            "the student's own loss",
            {"target": target, "weight": _TASK_WEIGHT},
        )
    if ending is None:
        raise InputError(
            f"The student returns no tensor to compare with '{target}'. Leave target= out, and "
            "attach its task loss with add_loss."
        )
    loss = Task("binary") if task == "auto" and ending.kind == "sigmoid" else loss
    more = {"target": target, **masks.of(ending.variable), "weight": _TASK_WEIGHT}
    return Entry("task", loss, ending.variable.name, "the labels", more)


def _is_on_tokens(members: Members, pair: Proposal) -> bool:
    return pair.role == "output" and tokens.predicts_tokens(members.student.model, pair.student)


def _output_losses(
    members: Members, teacher: Member, pair: Proposal, labelled: bool
) -> list[tuple[str, Loss, float]]:
    """Each loss on a pair of outputs, with its name and its share of their influence."""
    ours = pair.student
    plain: list[tuple[str, Loss, float]] = [("output", MSE(), 1.0)]
    if len(ours.shape) < 2 or pair.kinds == {"values"}:
        return plain
    if not fits(members, teacher, KD(), ours, pair.teacher):
        # Other classes than the student's would only pull its head away from the labels.
        return [] if labelled else plain
    if "sigmoid" in pair.kinds:
        return [("logits", KD(_TEMPERATURE, sigmoid=True), 1.0)]
    if ours.shape[ours.layout.features or -1] == 1:
        return plain
    if _is_on_tokens(members, pair):
        return [("logits", KD(1.0), 1.0)]
    if "masked" in pair.kinds:
        return [("logits", KD(_TEMPERATURE), 1.0)]
    # The outputs may be no classes at all. MSE is right for any, and pins what a softmax ignores.
    return [("logits", KD(_TEMPERATURE), _KD_SHARE), ("output", MSE(), 1 - _KD_SHARE)]


def _shares(members: Members, matches: Sequence[Match], weights: Any) -> list[float]:
    keys = [member.key for member in members.teachers]
    weights = dict.fromkeys(keys, 1.0) if weights is None else weights
    known = isinstance(weights, Mapping) and set(weights) == set(keys)
    if (
        not known
        or not all(is_number(x) and x >= 0 for x in weights.values())
        or not sum(weights.values())
    ):
        raise InputError(f"teacher_weights needs a number from 0 for each of the teachers {keys}.")
    own = [weights[match.teacher.key] for match in matches]
    return [weight / sum(own) for weight in own]


def _distillation_entries(
    members: Members,
    matches: Sequence[Match],
    masks: _Masks,
    labelled: bool,
    teacher_weights: Any,
    fades: bool,
    answers: str | None,
) -> Iterator[Entry]:
    """`answers` is a language model's labels: its logits count only where they predict one."""
    several = len(members.teachers) > 1
    for match, share in zip(matches, _shares(members, matches, teacher_weights), strict=True):
        roles = [proposal.role for proposal in match.proposals]
        rest = _BESIDE_TOKENS if any(_is_on_tokens(members, x) for x in match.proposals) else 1
        for index, pair in enumerate(match.proposals if share else ()):
            inner, place = pair.role in ("hint", "memory"), roles[: index + 1].count(pair.role)
            losses: list[tuple[str, Loss, float]] = [(pair.role, MSE(), 1.0)]
            if pair.role == "output":
                losses = _output_losses(members, match.teacher, pair, labelled)
            for name, loss, part in losses:
                # Balancing divides by the logits' length, which over a vocabulary would silence KD.
                # It is on the task loss's scale as it is.
                is_plain = isinstance(loss, KD) and _is_on_tokens(members, pair)
                scale = 1 if is_plain else rest / roles.count(pair.role)
                weight = float(f"{share * part * scale * _INFLUENCE[pair.role]:.3g}")
                more = {
                    "teacher": match.teacher.prefix * several + pair.teacher.name,
                    **masks.of(pair.student),
                    # Hints help most early on, and in the end only hold the student back.
                    "weight": Cosine(2 * weight, 0.0) if fades and inner else weight,
                    "balance": not is_plain,
                }
                if answers is not None and pair.role == "output":
                    more["mask"] = answers + NEXT
                origins = match.teacher.origins
                is_cut = origins and origins.between(pair.student, pair.teacher) is not None
                if pair.role != "output" and len(pair.student.shape) > 1 and not is_cut:
                    more["adapter"] = "linear"
                title = (
                    f"{match.teacher.key}_" * several + name + f"_{place}" * (inner or place > 1)
                )
                yield Entry(title, loss, pair.student.name, pair.reason, more)


class Recipe:
    """Matches the models of a merged program, and says what to attach to each pair."""

    def __init__(
        self,
        members: Members,
        fetch: Callable[..., dict[str, Any]],
        mask: str | None,
        batches: Any,
        student: str | None = None,
        teacher: str | None = None,
    ) -> None:
        model = members.student.model
        self._members, self._fetch, self._declared = members, fetch, Signature.of(model.module)
        self._example = name_inputs(self._declared, *model.example, ())
        self._survey = Survey(model)
        self._masks = _Masks(self._survey, self._example.values, mask)
        self._matches = propose(members, self._survey, self._run, batches, student, teacher)

    def _run(self, names: list[str], batch: Any) -> tuple[dict[str, Any], Tensor | None]:
        """What a data loader adds to the inputs, such as labels, is left out."""
        model, count = self._members.student.model, len(self._example.values)
        like = next(model.module.parameters(), None)
        batch = trees.map_tensors(
            lambda x: x if like is None or x.ndim < 2 else x.to(like.device), batch
        )
        args, batch = batch if isinstance(batch, CallArgs) else ((), batch)
        if isinstance(batch, Mapping):
            mask = batch.get(self._masks.name)
            feeds = (member.feed.asks_for for member in self._members.teachers if member.feed)
            taken = set(self._example.values).union(self._declared.names, *feeds)
            keywords = {name: batch[name] for name in batch if name in taken}
        else:
            is_one = not isinstance(batch, list | tuple) or isinstance(batch, PackedSequence)
            parts = dict(
                zip(self._example.values, [batch] if is_one else batch[:count], strict=False)
            )
            mask, args = (
                parts.get(self._masks.name or ""),
                tuple(parts.values())[: self._example.count],
            )
            keywords = dict(list(parts.items())[self._example.count :])
        with frozen(model.module), preserved_random_state():
            return self._fetch(names, *args, **keywords), mask

    def similarity(self, batches: Any) -> Similarity:
        return similarity(self._survey, self._matches, batches, self._run)

    def pairs(
        self,
        fades: bool,
        target: str | None = None,
        task: str = "auto",
        teacher_weights: Any = None,
    ) -> Pairs:
        """`fades` says that the run's length is known, so that weights can follow it."""
        entries = [] if target is None else [_task_entry(self._survey, self._masks, target, task)]
        entries += _distillation_entries(
            self._members,
            self._matches,
            self._masks,
            target is not None,
            teacher_weights,
            fades,
            target if task == "language_model" else None,
        )
        return Pairs(entries)
