"""Match the models of a merged program, on their structure or on batches."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from distill import trees
from distill.arguments import CallArgs, as_arguments, like_example
from distill.graph import frozen, preserved_random_state
from distill.matching.survey import Survey
from distill.merged.inputs import name_inputs
from distill.merged.members import MergedModels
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
        members: MergedModels,
        fetch: Callable[..., dict[str, Any]],
        mask: str | None,
        batches: Any,
        student: str | None = None,
        teacher: str | None = None,
    ) -> None:
        model = members.student.model
        self._members, self._fetch, self._signature = members, fetch, Signature.of(model.module)
        example = name_inputs(self._signature, *model.example, ()).values
        asked_for = (member.feed.asks_for for member in members.teachers if member.feed)
        self._input_names = set(example).union(self._signature.names, *asked_for)
        self._survey = Survey(model)
        self._masks = Masks(self._survey, example, mask)
        self._matches = propose(members, self._survey, self._run, batches, student, teacher)

    def _run(self, names: list[str], batch: Any) -> tuple[dict[str, Any], Tensor | None]:
        """The named variables on a batch, and its mask. What no model takes is left out."""
        model = self._members.student.model
        like = next(model.module.parameters(), None)
        batch = trees.map_tensors(
            lambda x: x if like is None or x.ndim < 2 else x.to(like.device), batch
        )
        is_named = isinstance(batch, Mapping | CallArgs)
        args, keywords = as_arguments(batch) if is_named else like_example(batch, model.example)
        mask = name_inputs(self._signature, args, keywords, ()).values.get(self._masks.name or "")
        keywords = {name: keywords[name] for name in keywords if name in self._input_names}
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
        """The pairs with their losses. With `fades`, weights follow the run's known length."""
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
