import pytest
import torch

from distill.errors import InputError
from distill.models import SkimRNN, cifar
from tests.by_hand import assert_trains_like_by_hand, close

# The counts that are published for the benchmark's own models.
PARAMETERS = {
    "resnet20": 278_324,
    "resnet56": 861_620,
    "resnet8x4": 1_233_540,
    "resnet32x4": 7_433_860,
    "wrn_16_2": 703_284,
    "wrn_40_1": 569_780,
    "wrn_40_2": 2_255_156,
    "vgg8": 3_965_028,
    "vgg13": 9_462_180,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_cifar_models_have_the_benchmarks_sizes(name):
    model = cifar(name)
    assert sum(x.numel() for x in model.parameters()) == PARAMETERS[name]
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 100)


def test_an_unknown_cifar_model_is_refused():
    with pytest.raises(InputError, match="is like resnet20"):
        cifar("alexnet")


def stripes(*counts):
    """Images of 12 rows, each with so many bands."""
    bands = [torch.arange(12) * count // 12 % 2 for count in counts]
    return torch.stack(bands)[:, None, :, None] + 0.01 * torch.randn(len(counts), 1, 12, 4)


def test_a_skimmer_takes_a_step_for_each_band_whatever_shares_its_batch():
    model, images, steps = SkimRNN([5, 3], columns=4), stripes(1, 4, 6), []
    model.cells[0].register_forward_hook(lambda *_: steps.append(1))
    together = model(images)
    assert len(steps) == 6
    close(together, torch.cat([model(image[None]) for image in images]))
    assert len(steps) == 6 + 1 + 4 + 6


def test_skimmers_train_like_by_hand():
    batches = [stripes(2, 3), stripes(6, 1), stripes(1, 1), stripes(3, 2)]
    pairs = [("cells.0*", "cells.1*"), ("output", "output")]
    assert_trains_like_by_hand(SkimRNN([5, 6], 4), SkimRNN([3], 4), batches, pairs)
