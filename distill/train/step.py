"""One optimiser step's forward and backward passes, exact over accumulated parts and ranks."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from distill.data.batches import Part
from distill.errors import TrainingError
from distill.graph import to_host
from distill.merged import Result
from distill.merged.terms.splitting import SplitBatch
from distill.sharding import reshard
from distill.train import counts
from distill.train.devices.hardware import Hardware
from distill.train.devices.ranks import Ranks
from distill.train.objective import Objective


class Reading(NamedTuple):
    """What the steps since the last reading came to, over all ranks."""

    means: dict[str, float]
    # The first step, term and value that was not finite. The other terms only follow it.
    non_finite: tuple[int, str, float] | None
    flags: list[float]


class Stepper:
    """Runs the forward and backward passes of steps. Only `read` waits for the device."""

    def __init__(
        self, objective: Objective, hardware: Hardware, ranks: Ranks, sharded: bool
    ) -> None:
        self._objective, self._hardware = objective, hardware
        self._ranks, self._sharded = ranks, sharded
        self._names = objective.term_names()
        self._root: Any = objective
        if ranks.grouped and not sharded:
            # Which parameters a loss reaches depends on the stage, and on the branches taken.
            self._root = DistributedDataParallel(objective, find_unused_parameters=True)
        # Each term's steps, sums and counts since they were last read, and its latest factor.
        self._seen: dict[str, list[tuple[int, Tensor, Tensor]]] = {x: [] for x in self._names}
        self._step = 0
        self.weights: dict[str, float | Tensor] = {}

    def _note(self, result: Result) -> None:
        for name, total in result.sums.items():
            self._seen[name].append((self._step, total.detach(), result.counts[name]))
        self.weights |= result.weights

    def _loss(self, part: Part, fractions: Tensor | None, split: SplitBatch | None) -> Tensor:
        """`fractions` is None for a rank's only part, and `split` too if there is one rank."""
        objective, ranks = self._objective, self._ranks
        if fractions is None and split is not None:
            result = split.run_only_part(partial(objective.result, part.batch), part.size > 0)
            counted = objective.counted(result.counts, part, self._hardware.device)
            fractions = counts.fractions(counted, split.totals(counted))
        else:
            result = objective.result(part.batch)
        if part.size:
            self._note(result)
        loss = result.loss
        if fractions is not None and result.terms:
            # The ranks' gradients are averaged, and these shares must add up.
            shares = dict(zip(self._names, fractions * ranks.count, strict=True))
            loss = torch.stack(
                [x * result.weights[name] * shares[name] for name, x in result.terms.items()]
            ).sum()
        if loss.grad_fn is None:
            if result.terms:
                raise TrainingError(
                    f"The losses {list(result.terms)} reach no parameter that trains."
                )
            # Every term was skipped. The other ranks still wait for this one's gradients.
            loss = next(x for x in objective.parameters() if x.requires_grad).sum() * 0
        return loss

    def backward(self, step: int, parts: Sequence[Part], scaler: torch.amp.GradScaler) -> None:
        """Leave the gradients of one step, whose parts are on the device."""
        self._step = step
        if len(parts) == 1 and self._ranks.count == 1:
            self._run_parts(parts, None, scaler)
        else:
            with self._objective.split(self._ranks) as split:
                self._run_parts(parts, split, scaler)

    def _run_parts(
        self, parts: Sequence[Part], split: SplitBatch | None, scaler: torch.amp.GradScaler
    ) -> None:
        hardware, root = self._hardware, self._root
        table: Any = [None]
        if len(parts) > 1 and split is not None:
            with hardware.autocast():
                table = self._objective.fractions(parts, split, self._ranks, hardware.device)
            if self._sharded:
                reshard(root)
        for index, (part, fractions) in enumerate(zip(parts, table, strict=True)):
            if self._sharded:  # as DDP does by itself
                self._ranks.share(self._objective.merged.terms.buffers())
            waits = index < len(parts) - 1 and isinstance(root, DistributedDataParallel)
            with root.no_sync() if waits else nullcontext():
                with hardware.autocast():
                    loss = root(self._loss, part, fractions, split)
                scaler.scale(loss).backward()

    def read(self, flags: Sequence[float]) -> Reading:
        """What all ranks have seen since the last reading. `flags` are for them to agree on."""
        seen, self._seen = self._seen, {name: [] for name in self._names}
        factors = {name: x for name, x in self.weights.items() if isinstance(x, Tensor)}
        tallies = (x for rows in seen.values() for _, *tally in rows for x in tally)
        numbers = iter([x.item() for x in to_host([*factors.values(), *tallies])])
        self.weights |= {name: next(numbers) for name in factors}
        rows_by_term = {
            name: [(step, next(numbers), next(numbers)) for step, *_ in rows]
            for name, rows in seen.items()
        }
        every = self._ranks.gathered((rows_by_term, list(flags)))
        means, non_finite = {}, []
        for name in self._names:
            if rows := [row for by_term, _ in every for row in by_term.get(name, ())]:
                means[name] = sum(row[1] for row in rows) / (sum(row[2] for row in rows) or 1)
                non_finite += [(step, name, x) for step, x, _ in rows if not math.isfinite(x)]
        agreed = [max(column) for column in zip(*(x for _, x in every), strict=True)]
        return Reading(means, min(non_finite, key=lambda row: row[0], default=None), agreed)
