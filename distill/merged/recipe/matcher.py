"""Match the models of a merged program, on their structure or on batches."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from distill import trees
from distill.arguments import CallArgs
from distill.graph import frozen, preserved_random_state
from distill.matching.survey import Survey
from distill.merged.inputs import name_inputs
from distill.merged.members import Members
from distill.merged.recipe.default import Masks, default_entries
from distill.merged.recipe.listing import Pairs
from distill.merged.recipe.proposing import propose, similarity
from distill.merged.views.pictures import Similarity
from distill.routing import Signature
from distill.tasks import BaseTask, as_task


class RecipeBuilder:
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
        self._masks = Masks(self._survey, self._example.values, mask)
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
        task: str | BaseTask = "auto",
        teacher_weights: Any = None,
    ) -> Pairs:
        """`fades` says that the run's length is known, so that weights can follow it."""
        return Pairs(
            default_entries(
                self._members,
                self._survey,
                self._matches,
                self._masks,
                as_task(task),
                target,
                teacher_weights,
                fades,
            )
        )
