"""Orders, parts, padding and views."""

import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from distill import DistillError
from distill.data import Augment, Splits
from distill.data.batches import Batches, Division
from tests.by_hand import close
from tests.train.problems import Sequences

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (torch.rand(2) for _ in range(self.count))


def counted(parts):
    return [index for part in parts for index in part.batch["sample_index"][: part.size].tolist()]


@hypothesis.settings(max_examples=40, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    st.integers(1, 40), st.integers(6, 12), st.integers(1, 2), st.integers(1, 3), st.booleans()
)
def test_every_sample_counts_once_an_epoch_over_ranks_and_parts(
    count, size, accumulate, ranks, streamed
):
    samples = Stream(count) if streamed else TensorDataset(torch.zeros(count, 2))
    every = [
        Batches(Splits(samples), Division(size, accumulate, rank, ranks)) for rank in range(ranks)
    ]
    steps = -(-count // size)
    trained = [part for own in every for parts in own.training(steps, 2 * steps) for part in parts]
    scored = [part for own in every for part in own.evaluation(samples)]
    assert sorted(counted(trained)) == sorted(counted(scored)) == list(range(count))
    assert len(trained) == len(scored) == steps * accumulate * ranks


@pytest.mark.parametrize("samples", [Stream(10), Sequences(10, 0, noise=1)])
def test_any_step_can_be_made_again_whatever_the_global_random_state(samples):
    batches = Batches(Splits(samples), Division(4), seed=3)
    whole, state = list(batches.training(0, 8)), torch.get_rng_state()
    close(
        [parts[0].batch for parts in batches.training(5, 8)],
        [parts[0].batch for parts in whole[5:]],
    )
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(whole[0][0].batch["input"], whole[3][0].batch["input"])


def views(augment, size, epoch, labels=None):
    images = torch.linspace(0, 1, 12 * 36).view(12, 1, 6, 6).sin()
    labels = torch.arange(12) if labels is None else labels
    batches = Batches(
        Splits(TensorDataset(images, labels), augment=augment, classes=12), Division(size)
    )
    made = [
        parts[0].batch for parts in batches.training(epoch * 12 // size, (epoch + 1) * 12 // size)
    ]
    order = torch.cat([batch["sample_index"] for batch in made]).argsort()
    return images, *(
        torch.cat([batch[key] for batch in made])[order] for key in ("input", "labels")
    )


def test_a_view_depends_on_its_sample_and_epoch_alone():
    augment = Augment(crop=0.3, shift=1, warp=0.1, flip=True, mixup=0.5, cutmix=1)
    close(views(augment, 4, 1), views(augment, 6, 1))
    assert not torch.allclose(views(augment, 4, 1)[1], views(augment, 4, 2)[1])


@pytest.mark.parametrize("augment", [Augment(mixup=1), Augment(cutmix=1)])
def test_mixed_labels_are_the_shares_of_the_mixed_pixels(augment):
    classes = torch.arange(12.0)
    data = Splits(
        TensorDataset(classes.view(12, 1, 1, 1).repeat(1, 1, 6, 6), classes.long()),
        augment=augment,
        classes=12,
    )
    batch = Batches(data, Division(12)).examples()[0]
    close(batch["input"].mean((1, 2, 3)), batch["labels"] @ classes)
    assert (batch["labels"].amax(1) < 1).any()


def test_shifts_are_whole_pixels_and_a_label_map_moves_with_its_image():
    places = torch.arange(12 * 36).view(12, 6, 6)
    images, moved, labels = views(Augment(shift=2, flip=True, fill=-1), 4, 0, places)
    close(moved[:, 0], torch.where(labels < 0, -1, images.flatten()[labels.clamp(min=0)]))
    assert set(labels[labels < 0].tolist()) == {-100} and (labels[:, 2, 2] > labels[:, 2, 3]).any()


def test_sequences_are_padded_with_a_mask_and_batched_by_length():
    samples = Sequences(70, 0)
    batch = Batches(Splits(samples), Division(10)).examples()[0]
    lengths = [len(samples[index][0]) for index in batch["sample_index"]]
    assert batch["mask"].sum(1).tolist() == lengths and torch.equal(
        batch["mask"], batch["labels"] != -100
    )
    samples.lengths = [len(x) for x in samples.samples]
    steps = Batches(Splits(samples), Division(10)).training(0, 7)
    assert all(parts[0].batch["mask"].all() for parts in steps)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_sample_is_named(workers):
    class Broken(Sequences):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 98 else 1 / 0

    batches = Batches(Splits(Broken(200, 0)), Division(50), workers=workers)
    with pytest.raises(DistillError, match=r"^Cannot load sample 98: ZeroDivisionError"):
        list(batches.training(0, 4))
