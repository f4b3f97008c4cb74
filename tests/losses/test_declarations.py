"""A loss from outside the package is treated by what it declares, and inherits no false promise."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from distill import losses, merge
from distill.data.batches import Part
from distill.errors import InputError, Unsupported
from distill.losses import Loss, Tally, masks
from distill.train.counts import planned
from tests.by_hand import close
from tests.losses.definitions import CASES

PROMISES = "forward_is_tally ignores_masked count_unit sums_positions is_cross_entropy".split()
IDS = torch.arange(21).view(3, 7)
MASK = torch.arange(7) < torch.tensor([[7], [2], [4]])


def promises(loss):
    return {name for name in PROMISES if getattr(loss, name)}


def tagger(width):
    return nn.Sequential(nn.Embedding(37, width), nn.Linear(width, 37))


def count_of(merged, term, **batch):
    return planned(merged, term, Part({"input_ids": IDS, **batch}, len(IDS)), False)


def hellinger(student, teacher):
    return (student.softmax(-1).sqrt() - teacher.softmax(-1).sqrt()).square().sum(-1)


class Hellinger(Loss):
    on_logits = sums_positions = True
    count_unit = "positions"

    def _tally(self, student, teacher, keep, axis):
        return Tally(hellinger(student, teacher).sum(), masks.positions(student, keep, axis))


class Worst(losses.KD):
    def _tally(self, student, teacher, keep, axis):
        return Tally(hellinger(student, teacher).max(), 1)


class WorstByForward(losses.KD):
    sums_positions = True  # true of the `tally` that it inherits, which it does not call

    def forward(self, student, teacher):
        return hellinger(student, teacher).max()


@pytest.mark.usefixtures("speedups")
@pytest.mark.parametrize(
    ("kind", "reduce", "is_fast"),
    [(Hellinger, torch.mean, True), (Worst, torch.max, False), (WorstByForward, torch.max, False)],
)
def test_heads_are_fused_and_counts_planned_only_on_a_promise(kind, reduce, is_fast):
    teacher, student = tagger(8), tagger(6)
    merged = merge(teacher, student, IDS)
    term = merged.add_loss(kind(), "output", "output", mask="mask")
    loss = merged(IDS, mask=MASK).loss
    expected = reduce(hellinger(student(IDS), teacher(IDS))[MASK])
    close(loss, expected)
    close(*(torch.autograd.grad(x, list(student.parameters())) for x in (loss, expected)))
    assert ("computed in chunks" in str(merged)) == is_fast
    assert count_of(merged, term, mask=MASK) == (13 if is_fast else None)


def test_a_subclass_keeps_the_promises_that_its_overrides_cannot_break():
    class Warm(losses.KD):
        def __init__(self):
            super().__init__(8.0)

    class Doubling(Loss):
        def tally(self, *args, **keywords):
            total, size, scale = super().tally(*args, **keywords)
            return Tally(total, size, 2 * scale)

    class Cubed(losses.MSE):
        def _summed(self, student, teacher, keep):
            return (student - teacher).abs().pow(3).sum()

    assert promises(Warm) == promises(losses.KD) == set(PROMISES) - {"is_cross_entropy"}
    assert promises(Worst) == promises(Cubed) == {"forward_is_tally", "ignores_masked"}
    assert promises(WorstByForward) == set()
    for bases in ((Doubling, losses.KD), (losses.KD, Doubling)):
        assert promises(type("Mixed", bases, {})) == {"forward_is_tally"}


def test_no_built_in_loss_has_lost_a_promise():
    for loss in (losses.ModelLoss(), *(case.make() for case in CASES.values())):
        assert loss.forward_is_tally and loss.ignores_masked, loss
        assert loss.count_unit or loss.depends_on_batch, loss


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 999), st.integers(0, 2), st.sampled_from([None, (3,), (3, 7)]))
def test_labels_alone_give_the_count_of_a_cross_entropy(seed, shift, mask_shape):
    torch.manual_seed(seed)
    labels = IDS.masked_fill(torch.rand(3, 7) < 0.3, -1)
    mask = mask_shape and torch.rand(mask_shape) < 0.7
    loss = losses.CrossEntropy(ignore_index=-1, shift=shift)
    assert loss.count_labels(labels, mask) == loss.tally(torch.randn(3, 7, 21), labels, mask).size


def test_counts_of_labels_are_planned_once_the_task_is_known():
    merged, labels = merge(tagger(8), tagger(6), IDS), IDS.masked_fill(~MASK, -100)
    guessed = merged.add_loss(losses.Task(), target="labels")
    shifted = merged.add_loss(losses.Task("language_model"), target="labels")
    assert [count_of(merged, x, labels=labels) for x in (guessed, shifted)] == [None, 10]
    merged(IDS, labels=labels)
    assert count_of(merged, guessed, labels=labels) == 13
    # Against a teacher there are no labels to count, and parts may differ in size.
    assert count_of(merged, merged.add_loss(losses.CrossEntropy(), "output", "output")) is None


class Gated(Loss):
    """Has a weight for each channel, and reads the bias of the teacher's layer."""

    needs_widths = True

    def size_for(self, student, teacher, positions, like):
        self.gate = nn.Parameter(torch.full((teacher[0],), 2.0))

    def teacher_parameters(self, layer):
        return {"offset": "bias"}

    def _tally(self, student, teacher, keep, axis, offset):
        return Tally((self.gate * student - teacher + offset).square().sum(), len(student))


def test_a_loss_gets_its_widths_and_the_teachers_parameters():
    teacher, student = (nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)) for _ in range(2))
    x = torch.randn(6, 3)
    merged = merge(teacher, student, x)
    terms = merged.add_loss(Gated(), "*", "*")
    assert [len(term.loss.gate) for term in terms] == [4, 5]
    expected = (2 * student[0](x) - x @ teacher[0].weight.T).square().sum() / 6
    close(merged(x).terms[terms[0].name], expected)


class Named(nn.Linear):
    def forward(self, x):
        return {"first": super().forward(x).mean(), "second": x.sum()}


class Product(Loss):
    on_whole_output = True

    def tally(self, output, target):
        return Tally(output["first"] * output["second"], 1)


class Tripled(losses.ModelLoss):
    def forward(self, output):
        return 3 * super().forward(output)


def test_a_loss_on_the_whole_output():
    student, x = Named(3, 2), torch.randn(4, 3)
    merged = merge(nn.Linear(3, 2), student, x)
    merged.add_loss(Product())
    merged.add_loss(Tripled())
    first, second = student(x).values()
    close(merged(x).terms, {"Product": first * second, "Tripled": 3 * (first + second)})
    with pytest.raises(InputError, match="Product .* takes no teacher="):
        merged.add_loss(Product(), teacher="output")


class Centred(Loss):
    depends_on_batch = True

    def _tally(self, student, teacher, keep, axis):
        gaps = student - teacher
        return Tally((gaps - gaps.mean(0)).square().sum(), len(student))


def test_a_loss_that_compares_samples_gets_all_parts_of_a_batch():
    teacher, student, x = nn.Linear(3, 4), nn.Linear(3, 4), torch.randn(7, 3)
    merged = merge(teacher, copy.deepcopy(student), x)
    merged.add_loss(Centred(), "output", "output")
    with merged.terms.one_batch(merged, x.chunk(3)):
        for part in x.chunk(3):
            merged(part).share({"Centred": 7}).backward()
    (student(x) - teacher(x)).var(0, correction=0).sum().backward()
    close(merged.student.weight.grad, student.weight.grad)


class Halved(losses.RKD):
    def forward(self, student, teacher):
        return super().forward(student, teacher) / 2


class Scaled(Centred):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))


class Listed(Centred):
    takes_list = 1, 2


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Halved, "not in tally"), (Scaled, "keeps statistics"), (Listed, "more than one pair")],
)
def test_one_that_cannot_be_given_all_parts_is_refused(kind, reason):
    x = torch.randn(6, 3)
    merged = merge(nn.Linear(3, 4), nn.Linear(3, 4), x)
    merged.add_loss(kind(), "output", "output")
    with pytest.raises(Unsupported, match=reason), merged.terms.one_batch(merged, x.chunk(2)):
        merged(x[:3])
