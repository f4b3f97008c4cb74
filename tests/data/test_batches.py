"""Orders, parts, padding and views."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import IterableDataset, TensorDataset

from distill import DistillError, trees
from distill.data import Augment, Images, Splits
from distill.data.batches import Batches, Division
from distill.data.views import Preprocessing
from distill.tasks import BaseTask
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
    trained = [part for x in every for parts in x.training(steps, 2 * steps) for part in parts]
    scored = [part for x in every for part in x.evaluation(samples)]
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


class Recorded(list):
    """A data set that notes which samples are read."""

    def __init__(self, samples):
        super().__init__(samples)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


def pixels(count=12):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8, generator=generator)
    return list(zip(images, range(count), strict=True))


@pytest.mark.parametrize("mixup", [0, 1])
def test_a_rank_reads_only_its_samples_and_their_partners(mixup):
    samples = Recorded(pixels(24))
    data = Splits(samples, augment=Augment(flip=True, mixup=mixup), classes=24)
    batches = Batches(data, Division(12, rank=1, ranks=3))
    samples.read.clear()
    (parts,) = batches.training(0, 1)
    assert samples.read[:4] == counted(parts) and len(samples.read) == 4 * (1 + mixup)
    samples.read.clear()
    assert counted(batches.evaluation(samples)) == samples.read == [4, 5, 6, 7, 16, 17, 18, 19]


def test_only_the_wait_for_training_batches_is_counted(monkeypatch):
    samples = Recorded(pixels())
    batches, thought = Batches(Splits(samples), Division(4)), []
    # A clock that a sample moves by a second, and the consumer by a hundred.
    clock = "distill.data.batches.perf_counter"
    monkeypatch.setattr(clock, lambda: len(samples.read) + sum(thought))
    for _ in batches.training(0, 2):
        thought.append(100)
        list(batches.evaluation(samples))
    assert batches.waited == 8


AUGMENTS = [
    None,
    Augment(mixup=1),
    Augment(crop=0.3, shift=1, warp=0.1, flip=True, mixup=0.5, cutmix=1, fill=-1),
]
FORMS = [
    Preprocessing(),
    Preprocessing(Images(6, (0.4, 0.5, 0.6), 0.2, resize=8), {"": None}),
    Preprocessing(Images(4, bgr=True), {"a": Images(11, interpolation="bicubic"), "b": Images()}),
]


@pytest.mark.parametrize("forms", FORMS)
@pytest.mark.parametrize("augment", AUGMENTS)
@pytest.mark.parametrize("streamed", [False, True])
def test_images_move_once_as_bytes_and_end_as_on_the_host(forms, augment, streamed):
    data = Splits(dict(enumerate(pixels())).values() if streamed else pixels(), classes=12)
    data = replace(data, augment=augment)
    deferred, plain = (Batches(data, Division(6), 1, forms, defers=x) for x in (True, False))
    close(deferred.examples(), plain.examples())
    for take in (lambda x: next(x.training(3, 4))[0], lambda x: next(x.evaluation(data.train))):
        begun, expected = take(deferred).batch, take(plain).batch
        sent = [x.dtype for x in trees.tensors_in(begun) if x.ndim == 4]
        has_partners = expected["labels"].ndim == 2 and not streamed
        assert sent == [torch.uint8] * (1 + has_partners)
        torch.testing.assert_close(deferred.on_device(begun, dict), expected, rtol=0, atol=0)


class NoWaits(TorchDispatchMode):
    """Fails at a blocking copy to the device. The meta device itself fails at any read."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and args[0].is_cpu:
            assert kwargs.get("device", args[0].device).type == "cpu" or kwargs["non_blocking"]
        return op(*args, **kwargs)


def test_finishing_on_a_device_reads_nothing_back():
    def move(batch):
        return trees.map_tensors(lambda x: x.to("meta", non_blocking=True), batch, 0)

    data = Splits(pixels(), augment=AUGMENTS[-1], classes=12)
    batches = Batches(data, Division(6), preprocessing=FORMS[-1], defers=True)
    (part,) = next(batches.training(0, 1))
    with NoWaits():
        batch = batches.on_device(part.batch, move)
    assert all(x.is_meta for x in batch.values()) and batch["teacher_a:input"].shape[2] == 11


class Brightness(BaseTask):
    def add_labels(self, batch):
        return batch | {"labels": torch.tensor(batch["input"].numpy().mean((1, 2, 3)))}


def test_a_users_code_gets_scaled_images_on_the_host():
    images = torch.stack([image for image, _ in pixels()]) / 255

    def finished(forms=None, **options):
        batches = Batches(Splits(pixels(), **options), Division(12), 0, forms, defers=True)
        batch = next(batches.evaluation(batches.data.train)).batch
        return batch, batches.on_device(batch, dict)

    before, after = finished(Preprocessing(Images(std=0.5), {"": torch.neg}))
    close((before["input"], before["teacher_input"], after), (2 * images, -images, before))
    close(finished(task=Brightness())[0]["labels"], images.mean((1, 2, 3)))
    flipped = finished(collate_fn=lambda rows: torch.stack([x.flip(2) for x, _ in rows]))
    close(flipped[1]["input"], images.flip(3))


def test_labels_of_other_lengths_put_no_mask_on_inputs_of_one_size():
    samples = [
        {"input_features": torch.rand(5, 7), "labels": torch.arange(1 + n)} for n in range(4)
    ]
    batch = Batches(Splits(samples), Division(4)).examples()[0]
    assert set(batch) == {"input_features", "labels", "sample_index"}
    assert (batch["labels"] != -100).sum(1).tolist() == (batch["sample_index"] + 1).tolist()


def test_mixing_refuses_samples_without_a_label():
    samples = TensorDataset(torch.rand(4, 1, 2, 2), torch.tensor([0, 1, -100, 1]))
    with pytest.raises(DistillError, match="a label for every sample"):
        Batches(Splits(samples, augment=Augment(mixup=1), classes=2), Division(4)).examples()
