"""CKA against the unbiased HSIC of Song et al. (2012), and the ordering against brute force."""

from itertools import combinations

import pytest
import torch

from distill.matching import cka
from tests.by_hand import close


def hsic(x, y):
    n = len(x)
    first, second = ((z.flatten(1) @ z.flatten(1).T).fill_diagonal_(0) for z in (x, y))
    product = first @ second
    whole = first.sum() * second.sum() / (n - 1) / (n - 2)
    return (product.trace() + whole - 2 * product.sum() / (n - 2)) / (n * (n - 3))


def test_cka_over_batches_equals_its_definition():
    similarity, sums = cka.CKAAccumulator(1, 1), torch.zeros(3, dtype=torch.float64)
    for count in (5, 9, 16):
        x = torch.randn(count, 3, 4, dtype=torch.float64) + 2
        y = torch.cat([x.flatten(1).tanh(), torch.randn(count, 3)], 1)
        similarity.add([x, y])
        sums += torch.stack([hsic(x, y), hsic(x, x), hsic(y, y)])
    close(similarity.matrix()[0, 0], sums[0] / (sums[1] * sums[2]).sqrt(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_the_best_pairs_in_order(seed):
    torch.manual_seed(seed)
    rows = 1 + seed % 4
    scores = torch.randn(rows, rows + seed // 4)
    best = max(
        combinations(range(scores.shape[1]), rows), key=lambda x: scores[range(rows), list(x)].sum()
    )
    assert cka.best_in_order(scores.tolist()) == list(best)
