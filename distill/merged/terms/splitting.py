"""One batch that is run in parts or on several ranks, with the terms of the whole batch."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from distill.errors import Unsupported
from distill.merged.result import Result
from distill.merged.terms.batch_parts import BatchParts
from distill.merged.terms.rehearsing import rehearsal

if TYPE_CHECKING:
    from distill.merged.terms.term import Term, Terms

# Runs the merged program on one part.
RunPart = Callable[[], Result]
# Adds a tensor up over the ranks, in place.
AllReduce = Callable[[Tensor], Any]


def check_splittable(terms: Sequence["Term"]) -> None:
    """Refuse a loss that compares samples, if it cannot be given a whole batch from its parts."""
    for term in terms:
        if not term.depends_on_batch:
            continue
        link = term.all_links()[0]
        loss = link.declared
        # Its weights or state would see the batch once for each of the parts.
        if loss.needs_widths or any(weight.requires_grad for weight in loss.parameters()):
            reason = "keeps statistics of its batch"
        elif not loss.forward_is_tally:
            reason = "compares samples in a forward of its own, not in tally"
        elif link.ends.listed or (link.ends.teacher and link.ends.target):
            reason = "compares samples across more than one pair of tensors"
        else:
            continue
        raise Unsupported(
            f"The loss '{term.name}' {reason}, so a batch that is run in parts would give another "
            "update. Use accumulate=1 and a smaller batch_size."
        )


class SplitBatch:
    """A context in which all calls of a merged program are parts of one batch.

    A balanced term gets one factor for all the parts, and a loss that compares samples gets all
    the samples of this rank. Call `prepare`, and then run the same parts in the same order.
    """

    def __init__(self, terms: "Terms", all_reduce: AllReduce | None = None) -> None:
        self._terms, self._all_reduce = terms, all_reduce
        active = terms.active()
        self._balances = {term.name: term.balance for term in active if term.balance is not None}
        self._coupled = [x for term in active for x in term.all_links() if x.depends_on_batch]
        self._calls = 0
        self._votes: Tensor | None = None
        self.is_rehearsing = False

    def __enter__(self) -> Self:
        self._terms.split = self
        for balance in self._balances.values():
            balance.hold()
        if self._coupled and self._all_reduce is not None:
            names = [term.name for term in self._terms.active() if term.depends_on_batch]
            warnings.warn(
                f"The losses {names} compare only the samples that share a rank, so their update "
                "depends on the number of ranks.",
                stacklevel=1,
            )
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._terms.split = None
        for link in self._coupled:
            link.batch_parts = None
        ran = [balance.has_run for balance in self._balances.values()]
        if ran and error is None:
            ran = self._on_any_rank(ran)
        for balance, has_run in zip(self._balances.values(), ran, strict=True):
            balance.release(counts=has_run)

    def _on_any_rank(self, flags: list[bool]) -> list[bool]:
        """Whether each flag is set on any rank. They must all agree on which steps measure."""
        if self._all_reduce is None:
            return flags
        if self._votes is None:
            self.totals(next(iter(self._balances.values())).influence.new_zeros(0))
        assert self._votes is not None
        return flags if all(flags) else (self._votes > 0).tolist()  # reading waits for the device

    def totals(self, counts: Tensor) -> Tensor:
        """`counts` added up over the ranks, once the last part's terms have been computed.

        The same message tells which balanced terms have run anywhere, which saves sending one.
        """
        flags = [balance.has_run for balance in self._balances.values()]
        votes = torch.tensor(flags, dtype=counts.dtype).to(counts.device, non_blocking=True)
        message = torch.cat([counts, votes])
        if self._all_reduce is not None:
            self._all_reduce(message)
        self._votes = message[len(counts) :]
        return message[: len(counts)]

    def next_part(self) -> None:
        """Move on to the next part. The terms call this at the start of each call."""
        for link in self._coupled:
            if link.batch_parts is not None:
                link.batch_parts.current = self._calls
        self._calls += 1

    def prepare(
        self, parts: Sequence[RunPart], fillers: Collection[int] = (), count: bool = False
    ) -> list[dict[str, Tensor]]:
        """Rehearse the parts, if any term needs that on this step.

        Args:
            fillers: The numbers of the parts that only keep this rank in step with the others.
            count: Rehearse in any case. Returns each part's counts; else maybe an empty list.
        """
        counts: list[dict[str, Tensor]] = []
        if self._coupled and len(parts) > 1:
            check_splittable(self._terms.active())
            collectors = [BatchParts() for _ in self._coupled]
            for link, collector in zip(self._coupled, collectors, strict=True):
                link.batch_parts = collector

            def collect(is_real: bool) -> None:
                for collector in collectors:
                    collector.collects = is_real

            counts = self._rehearse(parts, fillers, collect, gradients=False)
        if any(balance.is_scheduled for balance in self._balances.values()):
            counts = self._rehearse(parts, fillers, self._measure, gradients=True)
            self._update_balances()
        elif count and not counts:
            counts = self._rehearse(parts, fillers, lambda _: None, gradients=False)
        return counts

    def run_only_part(self, run: RunPart, is_real: bool) -> Result:
        """Run this rank's one part, with no rehearsal. Its `weights` are the whole batch's."""
        due = {name: x for name, x in self._balances.items() if x.is_scheduled}
        if not due:
            return run()
        old_factors = {name: balance.factor for name, balance in due.items()}
        self._measure(is_real)
        result = run()
        self._measure(False)
        self._update_balances()
        for name in due.keys() & result.weights.keys():
            result.weights[name] = result.weights[name] / old_factors[name] * due[name].factor
        return result

    def _rehearse(
        self,
        parts: Sequence[RunPart],
        fillers: Collection[int],
        listen: Callable[[bool], None],
        gradients: bool,
    ) -> list[dict[str, Tensor]]:
        """Each part's counts. `listen` is told before each part whether it is a real one."""
        counts = []
        self.is_rehearsing = True
        with rehearsal(self._terms.counter.student, self._terms), torch.set_grad_enabled(gradients):
            for index, run in enumerate(parts):
                listen(index not in fillers)
                counts.append(run().counts)
        listen(False)
        self._calls, self.is_rehearsing = 0, False
        return counts

    def _measure(self, is_on: bool) -> None:
        for balance in self._balances.values():
            balance.collects = is_on

    def _update_balances(self) -> None:
        due = [balance for balance in self._balances.values() if balance.is_scheduled]
        measurements = [balance.collected() for balance in due]
        pooled = torch.cat(measurements)
        if self._all_reduce is not None:
            self._all_reduce(pooled)
        for balance, total in zip(due, pooled.split(list(map(len, measurements))), strict=True):
            balance.update(total)
