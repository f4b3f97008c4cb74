"""Linear CKA over batches, and the best pairs that keep both models' order of depth.

The estimate is the unbiased one of Nguyen, Raghu and Kornblith, "Do Wide and Deep Networks Learn
the Same Things?" (2021). It compares whole samples, so the two sides may have any shapes.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

LEAST_SAMPLES, MOST_SAMPLES = 4, 512


def _centred_gram(features: Tensor) -> Tensor:
    """The U-centred Gram matrix, flat. The dot product of two is their HSIC, times n (n - 3)."""
    rows = features[:MOST_SAMPLES].flatten(1).float()
    rows = rows - rows.mean(0)
    count = len(rows)
    gram = (rows @ rows.T).cpu().double().fill_diagonal_(0)
    means = gram.sum(0) / (count - 2)
    centred = gram - means - means.unsqueeze(1) + means.sum() / (count - 1)
    return centred.fill_diagonal_(0).flatten() / math.sqrt(count * (count - 3))


class CKAAccumulator:
    """Accumulates the CKA of each of the student's variables with each of the teacher's."""

    def __init__(self, student_count: int, teacher_count: int) -> None:
        self._rows, count = student_count, student_count + teacher_count
        self._hsic = torch.zeros(count, count, dtype=torch.float64)

    def add(self, values: Sequence[Tensor]) -> None:
        """Add one batch: the student's variables and then the teacher's, all batch first."""
        grams = torch.stack([_centred_gram(value) for value in values])
        self._hsic += grams @ grams.T

    def matrix(self) -> Tensor:
        sizes = self._hsic.diagonal().sqrt()
        every = (self._hsic / sizes / sizes.unsqueeze(1)).nan_to_num(0, 0, 0)
        return every[: self._rows, self._rows :]


def best_in_order(scores: Sequence[Sequence[float]]) -> list[int]:
    """A column for each row, each later than the last, with the largest sum."""
    # For each number of leading columns: the best total of the rows so far, and their columns.
    best: list[tuple[float, list[int]]] = [(0.0, [])] * (len(scores[0]) + 1)
    for row in scores:
        extended: list[tuple[float, list[int]]] = [(-torch.inf, [])]
        for column, score in enumerate(row):
            total, chosen = best[column]
            taken = total + score, [*chosen, column]
            extended.append(taken if taken[0] >= extended[-1][0] else extended[-1])
        best = extended
    return best[-1][1]
