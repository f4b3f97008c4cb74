"""A loss attached to variables, and the weighted sum of all such terms."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distill import trees
from distill.errors import DistillError, InputError, NameClash
from distill.graph import Logits, materialize
from distill.losses import Tally
from distill.merged.result import DeferredOutput, Result
from distill.merged.terms.balance import Balance, squares
from distill.merged.terms.fusing import Fused, FusionCandidate, fuse
from distill.merged.terms.links import Link
from distill.merged.terms.optimizers import StepCounter
from distill.merged.terms.splitting import AllReduce, SplitBatch
from distill.schedules import Setting, value_at


class Term(nn.Module):
    """One entry of `result.terms`: a loss and its weight, with a link for each teacher."""

    def __init__(self, name: str, links: Sequence[Link], weight: Setting, balance: bool) -> None:
        super().__init__()
        self.name, self.weight = name, weight
        # One that is not active is left out, and so are the variables that only it needs.
        self.active = True
        # The call that made it, to know a repeat by.
        self.call = ""
        self.links = nn.ModuleList(links)
        self.balance = Balance(len(links[0].ends.student)) if balance else None
        self._links = list(links)

    def all_links(self) -> list[Link]:
        return self._links

    @property
    def loss(self) -> Callable[..., Any]:
        return self._links[0].loss

    @property
    def adapter(self) -> nn.Module | None:
        """That of its first variable and teacher."""
        return next(iter(self._links[0].adapters), None)

    @property
    def depends_on_batch(self) -> bool:
        return any(link.depends_on_batch for link in self._links)

    @property
    def scheduled(self) -> bool:
        return callable(self.weight) or bool(self._links[0].declared.schedules)

    def forward(
        self,
        variables: Mapping[str, Any],
        inputs: Mapping[str, Any],
        counter: StepCounter,
        fused: Fused,
    ) -> tuple[Tally, float | Tensor] | None:
        """Its tally and its factor; None if a variable did not run."""
        try:
            return self._compute(variables, inputs, counter, fused)
        except DistillError as error:
            raise type(error)(f"In the loss '{self.name}': {error}") from None
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            ends = self._links[0].ends
            tensors = [variables.get(x, inputs.get(x)) for x in (*ends.variables, *ends.sources)]
            shapes = [list(x.shape) for x in tensors if isinstance(x, Tensor)]
            raise InputError(f"The loss '{self.name}' fails on shapes {shapes}: {error}") from error

    def _weight(self, counter: StepCounter) -> float:
        return (
            value_at(self.weight, counter.step, counter.total)
            if callable(self.weight)
            else self.weight
        )

    def _ready(
        self, variables: Mapping[str, Any], inputs: Mapping[str, Any], counter: StepCounter
    ) -> tuple[list[Link], Any, Any]:
        """The links whose variables ran, with their schedules set; the target; and the mask."""
        ends = self._links[0].ends
        if any(name not in inputs and variables[name] is None for name in ends.sources):
            return [], None, None
        target, mask = (x and inputs.get(x, variables.get(x)) for x in (ends.target, ends.mask))
        if ends.target is not None and target is None:
            raise InputError(f"it needs '{ends.target}', but it is None.")
        links = [
            link
            for link in self._links
            if link.share and all(variables[name] is not None for name in link.ends.variables)
        ]
        for link in links:
            if link.declared.schedules:
                link.declared.follow_schedules(counter.step, counter.total)
        return links, target, ends.mask_from(mask)

    @property
    def is_fusable(self) -> bool:
        """Whether it can be computed with its head. Several teachers' influences do not add up."""
        return self.balance is None or len(self._links) == 1

    def fusion_candidates(
        self, variables: Mapping[str, Any], inputs: Mapping[str, Any], counter: StepCounter
    ) -> list[FusionCandidate]:
        """Its links that run on this call, each with the factor that its mean will get."""
        try:
            links, target, mask = self._ready(variables, inputs, counter)
            weight = self._weight(counter)
        except DistillError:
            return []  # `forward` says so, with the term's name
        balance, total = self.balance, sum(link.share for link in links)
        factor = weight * (1 if balance is None else balance.factor)
        measure = squares if balance is not None and balance.is_due else None
        return [FusionCandidate(x, target, mask, factor * x.share / total, measure) for x in links]

    def _compute(
        self,
        variables: Mapping[str, Any],
        inputs: Mapping[str, Any],
        counter: StepCounter,
        fused: Fused,
    ) -> tuple[Tally, float | Tensor] | None:
        links, target, mask = self._ready(variables, inputs, counter)
        if not links:
            return None
        tallies = [fused[x][0] if x in fused else x(variables, target, mask) for x in links]
        tally = tallies[0]
        if len(links) > 1:
            mean: Any = sum(link.share * x.mean for link, x in zip(links, tallies, strict=True))
            tally = Tally(mean * tally.size / sum(link.share for link in links), tally.size)
        if self.balance is None:
            return tally, self._weight(counter)
        tensors = [
            [x for x in trees.tensors_in([variables[name]]) if x.requires_grad]
            for name in links[0].ends.student
        ]
        if links[0] in fused:
            factor = self.balance(tally, tensors, fused[links[0]][1])
        else:
            factor = self.balance(tally, materialize(tensors))
        return tally, factor * self._weight(counter)


def _key(term: Term) -> str:
    """A term's key in the state dict. It is by name, so the order of `add_loss` does not matter."""
    return "term_" + term.name.replace("%", "%25").replace(".", "%2E")


class Terms(nn.Module):
    """The terms of a merged program, in the order added."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.counter = StepCounter(student)
        self._reported: set[str] = set()
        self._unshareable = frozenset[str]()
        # The batch that the calls are parts of, if they are.
        self.split: SplitBatch | None = None

    def add(self, term: Term) -> None:
        self.add_module(_key(term), term)
        if term.balance is not None or term.depends_on_batch:
            self._unshareable |= {term.name}

    def remove(self, term: Term) -> None:
        del self._modules[_key(term)]
        self._unshareable -= {term.name}

    def free_names(
        self, loss: Callable[..., Any], name: str | None, parts: list[str] | None
    ) -> list[str]:
        """Unused names for a new term, or for one on each of the `parts`."""
        taken = {term.name for term in self.all()}

        def spelled(stem: str) -> list[str]:
            return [stem] if parts is None else [f"{stem}/{part}" for part in parts]

        if name is None:
            stem = getattr(loss, "__name__", type(loss).__name__).strip("<>")
            numbered = (f"{stem}_{number}" for number in range(2, len(taken) + 3))
            return next(x for x in map(spelled, (stem, *numbered)) if taken.isdisjoint(x))
        if not isinstance(name, str) or not name:
            raise InputError(f"A loss's name is a string, not {name!r}.")
        if clashing := taken.intersection(spelled(name)):
            raise NameClash(
                f"There is already a loss named '{min(clashing)}'. Choose another name, or call "
                "remove_loss first."
            )
        return spelled(name)

    def all(self) -> list[Term]:
        return [term for term in self._modules.values() if isinstance(term, Term)]

    def active(self) -> list[Term]:
        return [term for term in self.all() if term.active]

    @contextmanager
    def one_batch(
        self,
        run: Callable[[Any], Result],
        parts: Sequence[Any],
        all_reduce: AllReduce | None = None,
    ) -> Iterator[None]:
        """Make the merged program's calls within this context the parts of one batch.

        With `result.share(totals)`, the update is then the whole batch's, also for balanced terms
        and for losses that compare samples with each other.

        Args:
            run: Calls the merged program on a part. It serves for rehearsals, which are undone.
            parts: This rank's parts, in the order in which they will be run.
            all_reduce: With several ranks, `torch.distributed.all_reduce`.
        """
        with SplitBatch(self, all_reduce) as batch:
            batch.prepare([partial(run, part) for part in parts])
            yield

    def _scheduled(self) -> bool:
        return any(term.scheduled for term in self.all())

    def forward(
        self, variables: Mapping[str, Any], inputs: Mapping[str, Any], output: Any
    ) -> Result:
        if self.split is not None:
            self.split.next_part()
        result = self.weighted(variables, inputs, output)
        if self.split is None:
            result.unshareable = self._unshareable
        elif self.split.is_rehearsing:
            result.skipped = ()  # the real run reports them
            return result
        self._watch(result)
        return result

    def weighted(
        self, variables: Mapping[str, Any], inputs: Mapping[str, Any], output: Any
    ) -> Result:
        """Compute the active terms and their weighted sum.

        `variables` holds None for one that did not run; `inputs`, for one that is absent.
        """
        values, sums, counts, weights, skipped = {}, {}, {}, {}, []
        total: Tensor | None = None
        fused: Fused = {}
        if is_deferred := any(isinstance(value, Logits) for value in variables.values()):
            candidates = [
                candidate
                for term in self.active()
                if term.is_fusable
                for candidate in term.fusion_candidates(variables, inputs, self.counter)
            ]
            fused = fuse(candidates, variables)
        for term in self.active():
            name, outcome = term.name, term(variables, inputs, self.counter, fused)
            if outcome is None:
                skipped.append(name)
                continue
            tally, weight = outcome
            sums[name], size, weights[name] = tally.sum, tally.size, weight
            value = values[name] = tally.mean
            is_tensor = isinstance(size, Tensor)
            counts[name] = size if is_tensor else torch.full((), size, device=value.device)
            value = value * weight if isinstance(weight, Tensor) or weight != 1 else value
            total = value if total is None else total + value
        if total is None:
            total = torch.zeros((), requires_grad=bool(skipped) and torch.is_grad_enabled())
        output = DeferredOutput(output) if is_deferred else output
        return Result(total, values, output, tuple(skipped), sums, counts, weights)

    def _watch(self, result: Result) -> None:
        """Tell the step counter of a training call, and warn once of a term that is not finite."""
        if self.training and result.loss.requires_grad:
            self.counter.note_call(not self.counter.step and self._scheduled())
        # Elsewhere, looking would make every step wait for the device.
        if result.loss.is_cpu and not math.isfinite(result.loss.item()):
            for name, value in result.non_finite().items():
                if name not in self._reported:
                    self._reported.add(name)
                    warnings.warn(f"The loss '{name}' is {value}.", RuntimeWarning, stacklevel=8)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._scheduled():
            destination[prefix + "step"] = torch.tensor(self.counter.step)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:
        if prefix + "step" in state_dict:
            self.counter.step = int(state_dict.pop(prefix + "step"))
        super()._load_from_state_dict(state_dict, prefix, *more)
