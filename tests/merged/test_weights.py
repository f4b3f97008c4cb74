"""Sums and counts, schedules, balancing, several teachers, and losses of other kinds."""

import copy
import math

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional

from distill import DistillError, losses, merge, schedules
from distill.errors import NonFiniteLoss, StaleOptimizer
from tests.by_hand import close
from tests.losses.definitions import CASES
from tests.models import MLP, Net

mse = functional.mse_loss
LENGTHS = torch.tensor([7, 2, 3, 1, 5, 5, 6, 2])


def tagger(width):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))


def uneven_problem():
    torch.manual_seed(0)
    x, labels = torch.randn(8, 7, 4), torch.randint(3, (8, 7))
    merged = merge(tagger(8), tagger(5), x)
    merged.add_loss(losses.KD(), "output", "output", mask="mask", weight=0.9)
    merged.add_loss(losses.MSE(), "1", "1", mask="mask", weight=schedules.Linear(2, 1, 5))
    merged.add_loss(functional.l1_loss, "0", "0", mask="mask")
    merged.add_loss(losses.CrossEntropy(), "output", target="labels")
    mask = torch.arange(7) < LENGTHS[:, None]
    labels = labels.masked_fill(~mask | (labels == 2), -100)

    def part(rows):
        length = int(LENGTHS[rows].max())
        return {
            "input": x[rows, :length],
            "mask": mask[rows, :length],
            "labels": labels[rows, :length],
        }

    return merged, part


def trained(size):
    merged, part = uneven_problem()
    optimizer = torch.optim.SGD(merged.parameters(), lr=0.1)
    parts = [part(slice(start, start + size)) for start in range(0, 8, size)]
    positions, labels = LENGTHS.sum(), sum((x["labels"] != -100).sum() for x in parts)
    totals = {"KD": positions, "MSE": positions, "l1_loss": positions, "CrossEntropy": labels}
    for _ in range(3):
        for each in parts:
            result = merged(**each)
            (result.loss if size == 8 else result.share(totals)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return merged


@pytest.mark.parametrize("size", [1, 2, 3])
def test_accumulation_gives_the_update_of_the_whole_batch(size):
    merged = trained(size)
    close(merged.state_dict(), trained(8).state_dict())
    assert merged.step == 3


def one_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    merged, part = uneven_problem()
    optimizer = torch.optim.SGD(merged.parameters(), lr=0.1)
    wrapped = nn.parallel.DistributedDataParallel(merged)
    for _ in range(3):
        result = wrapped(**part(slice(0, 3) if rank else slice(3, 8)))
        totals = torch.stack(list(result.counts.values()))
        distributed.all_reduce(totals)
        (2 * result.share(dict(zip(result.counts, totals, strict=True)))).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(merged.state_dict(), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_give_the_update_of_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path,), nprocs=2)
    close([torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)], [trained(8).state_dict()] * 2)


def test_a_users_loss_may_give_its_own_sum_and_count():
    teacher, student, x = tagger(8), tagger(5), torch.randn(6, 4)
    merged = merge(teacher, student, x)
    merged.add_loss(lambda s, t: ((s - t).abs().sum(), 4), "output", "output", name="own")
    merged.add_loss(lambda s: s.square().mean(), "1", name="alone")
    result, total = merged(x), (student(x) - teacher(x)).abs().sum()
    close(result.terms, {"own": total / 4, "alone": student[:2](x).square().mean()})
    assert result.counts == {"own": 4, "alone": 6} and result.sums["own"] == total


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.Linear(0, 1, 4), [0, 0.25, 0.5, 0.75, 1, 1]),
        (schedules.Linear(1, 0, 0, delay=2), [1, 1, 0, 0, 0, 0]),
        (schedules.Cosine(4, 0, 0.5, delay=1), [4, 4, 3, 1, 0, 0]),
        (schedules.Exponential(8, 1, 3), [8, 4, 2, 1, 1, 1]),
        (schedules.Warmup(2, schedules.Linear(6, 0)), [0, 2.5, 4, 3, 2, 1]),
        (lambda step: step**2, [0, 1, 4, 9, 16, 25]),
    ],
)
def test_weights_and_temperatures_follow_the_optimisers_steps(schedule, expected):
    teacher, student, x = tagger(8), tagger(5), torch.randn(6, 4)
    merged = merge(teacher, student, x)
    merged.total_steps = 6
    merged.add_loss(losses.KD(schedules.Linear(6, 1, 5)), "output", "output", weight=schedule)
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in student[::2]]
    for step, weight in enumerate(expected):
        with torch.no_grad():
            merged(x)
        loss = merged(x).loss
        close(loss, weight * losses.KD(6 - step)(student(x), teacher(x)))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()


def test_schedules_and_balance_resume_from_a_state_dict():
    def build():
        torch.manual_seed(0)
        merged = merge(tagger(8), tagger(5), torch.randn(6, 4))
        merged.add_loss(losses.MSE(), "1", "1", weight=schedules.Cosine(2, 0, 30), balance=True)
        return merged

    def train(merged, batches):
        optimizer = torch.optim.SGD(merged.parameters(), lr=0.1)
        for x in batches:
            optimizer.zero_grad()
            merged(x).loss.backward()
            optimizer.step()
        return merged

    batches, resumed = torch.randn(25, 6, 4), build()
    resumed.load_state_dict(train(build(), batches[:13]).state_dict())
    close(train(resumed, batches[13:]).state_dict(), train(build(), batches).state_dict())
    assert copy.deepcopy(resumed).step == 25


@pytest.mark.parametrize("loss", [losses.MSE(), losses.RKD(), losses.VID(), losses.KD()])
@pytest.mark.parametrize("scale", [2e-5, 30000])
def test_a_balanced_terms_influence_does_not_depend_on_its_scale(device, loss, scale):
    def weights(factor):
        torch.manual_seed(0)
        batches, own = torch.randn(12, 6, 4).to(device), copy.deepcopy(loss)
        merged = merge(tagger(8).to(device), tagger(5).to(device), batches[0])
        merged.add_loss(lambda s, t: factor * own(s, t), "output", "output", balance=True)
        merged.add_loss(losses.MSE(), "1", "1")
        optimizer = torch.optim.SGD(merged.parameters(), lr=0.02)
        for x in batches:
            optimizer.zero_grad()
            merged(x).loss.backward()
            optimizer.step()
        return list(merged.parameters())

    close(weights(scale), weights(1), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e3])
def test_a_balanced_gradient_is_the_weight_over_the_variables_size(size):
    """Logits near zero count as 0.25 each, so that their gradient stays bounded."""
    student = Net(lambda s, x: x * s.scale, scale=nn.Parameter(torch.full((6, 4), size)))
    x = torch.randn(6, 4)
    merged = merge(nn.Tanh(), student, x)
    merged.add_loss(losses.MSE(), "output", "output", weight=3, balance=True)
    result = merged(x)
    slope = torch.autograd.grad(result.loss, result.output)[0].norm()
    close(slope, 3 / result.output.detach().norm().clamp(min=0.25 * math.sqrt(24)))


def test_a_student_that_equals_its_teacher_is_not_thrown_off():
    teacher, x = tagger(5), torch.randn(6, 4)
    merged = merge(teacher, copy.deepcopy(teacher), x)
    merged.add_loss(losses.MSE(), "output", "output", balance=True)
    merged(x).loss.backward()
    assert not any(parameter.grad.any() for parameter in merged.parameters())


@pytest.mark.parametrize(
    ("teacher", "shares"),
    [
        ("1", (0.5, 0.5)),
        (["big.1", "teacher_wide_1"], (0.5, 0.5)),
        ({"big.1": 3, "wide.1": 1}, (0.75, 0.25)),
        ({"big.1": 0, "wide.1": 2}, (0, 1)),
    ],
)
def test_several_teachers_by_mean_or_by_weights(teacher, shares):
    teachers, student, x = {"big": tagger(8), "wide": tagger(12)}, tagger(5), torch.randn(6, 4)
    merged = merge(teachers, student, x)
    links = merged.add_loss(losses.MSE(), "1", teacher).all_links()
    parts = zip(shares, links, teachers.values(), strict=True)
    expected = sum(w * mse(link.adapters[0](student[:2](x)), t[:2](x)) for w, link, t in parts)
    close(merged(x).loss, expected)


def stages(*widths):
    layers = [nn.Conv2d(a, b, 3, 2, 1) for a, b in zip((4, *widths), widths, strict=False)]
    return nn.Sequential(
        *(nn.Sequential(x, nn.BatchNorm2d(x.out_channels), nn.ReLU()) for x in layers)
    )


def test_losses_over_several_variables_take_lists_or_a_pattern():
    teacher, student, x = stages(6, 8, 9).eval(), stages(2, 8, 5).eval(), torch.randn(3, 4, 16, 16)
    merged = merge(teacher, student, x)
    fsp = merged.add_loss(losses.FSP(), ["0", "1"], ["0", "1"])
    review = merged.add_loss(losses.ReviewKD(), "*.2", "*.2")
    merged.add_loss(
        lambda s, t: mse(s[0], t[0]) - s[1].mean(), ["1", "1.0"], ["1", "1.0"], name="own"
    )
    ours, theirs = ([model[:depth](x) for depth in (1, 2, 3)] for model in (student, teacher))
    expected = {
        "FSP": losses.FSP()([fsp.adapter(ours[0]), ours[1]], theirs[:2]),
        "ReviewKD": review.loss(ours, theirs),
        "own": mse(ours[1], theirs[1]) - student[1][0](ours[0]).mean(),
    }
    close(merged(x).terms, expected)


def test_a_pattern_pairs_layers_by_depth():
    def stack(count):
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)))

    teacher, student, x = stack(12), stack(4), torch.randn(3, 4)
    merged = merge(teacher, student, x)
    terms = merged.add_loss(losses.VID(), "*.1", "*.1", name="vid")
    expected = {
        f"vid/{i}.1": losses.VID()(student[: i + 1](x), teacher[: 3 * i + 3](x)) for i in range(4)
    }
    close(merged(x).terms, expected)
    assert len({term.loss.raw_variances for term in terms}) == 4


def test_ofd_takes_its_margins_from_the_teachers_batch_norm_as_it_is_now():
    teacher, student, x = stages(6).eval(), stages(6).eval(), torch.randn(3, 4, 8, 8)
    merged, norm = merge(teacher, student, x), teacher[0][1]
    merged.add_loss(losses.OFD(), "0.1", "0.1")
    nn.init.normal_(norm.bias)
    sides = (model[0][:2](x) for model in (student, teacher))
    close(merged(x).loss, losses.OFD()(*sides, scale=norm.weight, shift=norm.bias))


# The losses that compare two models' features, each with the names that it takes.
ON_FEATURES = {
    name: "1" if case.make().takes_list is None else ["0", "1"]
    for name, case in CASES.items()
    if not case.make().on_logits and not name.startswith("Attention")
}


@pytest.mark.parametrize("name", ON_FEATURES)
def test_adapters_and_each_losss_own_weights_are_trained_and_saved(device, name):
    x, teacher = torch.randn(4, 4, 8, 8, device=device), stages(6, 8).to(device)
    more = {"target": "index"} if name == "CRD" else {}
    keywords = {"index": torch.arange(4)} if more else {}

    def build():
        merged = merge(teacher, stages(2, 4).to(device), x)
        stale = torch.optim.SGD(merged.parameters(), lr=0.1)
        merged.add_loss(CASES[name].make(), ON_FEATURES[name], ON_FEATURES[name], **more)
        return merged, stale

    merged, stale = build()
    own = dict(merged.terms.named_parameters())
    assert bool(own) == (name not in ("AT", "NST", "RKD", "PKT", "SP", "MiniLM"))
    before = {key: value.detach().clone() for key, value in own.items()}
    merged(x, **keywords).loss.backward()
    if own:
        with pytest.raises(StaleOptimizer):
            stale.step()
    torch.optim.Adam(merged.parameters()).step()
    # A softmax over positions, and standardising, both undo a bias.
    assert all(not torch.equal(before[key], x) or key.endswith("bias") for key, x in own.items())
    other = build()[0]
    other.load_state_dict(merged.state_dict())
    values = []
    for each in (merged, other):
        torch.manual_seed(0)
        values.append(each.eval()(x, **keywords).loss)
    close(*values)


@pytest.mark.parametrize("name", ON_FEATURES)
def test_every_loss_between_a_map_and_tokens_and_between_frame_rates(name):
    def tokens(self, x):
        found = torch.cat([self.first.expand(len(x), 1, -1), self.embed(x).flatten(2).mT], 1)
        return self.get_submodule("1")(self.get_submodule("0")(found))

    members = {"first": nn.Parameter(torch.randn(1, 1, 6)), "embed": nn.Conv2d(4, 6, 4, 4)}
    transformer = Net(tokens, **members, **{"0": nn.Linear(6, 6), "1": nn.Linear(6, 6)})
    rates = [nn.Sequential(nn.Conv1d(4, n, k, k), nn.Conv1d(n, n, 1)) for n, k in ((6, 1), (4, 2))]
    mask = torch.arange(8) < torch.tensor([[8], [4], [6], [2]])
    for pair, x in (
        ((transformer, stages(2, 4)), torch.randn(4, 4, 8, 8)),
        (rates, torch.randn(4, 4, 8)),
    ):
        more = {"target": "index"} if name == "CRD" else {}
        merged = merge(*pair, x)
        merged.add_loss(
            CASES[name].make(), ON_FEATURES[name], ON_FEATURES[name], mask="mask", **more
        )
        keywords = {"mask": mask if x.ndim == 3 else mask[:, 0]} | dict.fromkeys(
            more.values(), torch.arange(4)
        )
        outcomes = []
        for junk in (0, 1e3):
            torch.manual_seed(0)
            given = x.masked_fill(~mask[:, None], junk) if x.ndim == 3 else x
            loss = merged.eval()(given, **keywords).loss
            outcomes.append([loss, *torch.autograd.grad(loss, pair[1][0].parameters())])
        close(*outcomes)
        assert outcomes[0][1].isfinite().all() and outcomes[0][1].any()


def test_the_loss_that_a_hugging_face_model_returns():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    teacher, student = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    ids = torch.randint(20, (2, 5))
    merged = merge(teacher, student, ids)
    merged.add_loss(losses.ModelLoss(shift=1), "output[loss]", target="labels")
    labels = ids.index_fill(1, torch.tensor(4), -100)
    result = merged(ids, labels=labels)
    close(result.loss, student(ids, labels=labels).loss)
    assert result.counts["ModelLoss"] == 6


def test_the_losses_that_a_detector_returns_are_added_up():
    student = Net(
        lambda s, x: {"boxes": s.f(x).sum(), "classes": s.f(x).square().sum()}, f=nn.Linear(4, 1)
    )
    x = torch.randn(2, 4)
    merged = merge(MLP(), student, x)
    merged.add_loss(losses.ModelLoss())
    merged.add_loss(losses.ModelLoss(), "output[boxes]", weight=2)
    close(merged(x).loss, 3 * student(x)["boxes"] + student(x)["classes"])


def test_a_nan_is_reported_with_its_terms_name():
    x = torch.randn(2, 4)
    merged = merge(tagger(8), tagger(5), x)
    merged.add_loss(losses.KD(), "output", "output")
    merged(x).require_finite()
    merged.add_loss(lambda s, t: (s - t).sum() * math.nan, "output", "output", name="broken")
    with pytest.warns(RuntimeWarning, match="'broken' is nan"):
        result = merged(x)
    with pytest.raises(NonFiniteLoss, match="'broken' is nan"):
        result.require_finite()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"student": ["0", "1"], "teacher": ["0", "1"]}, "one variable a side"),
        ({"loss": losses.FSP()}, "list of 2"),
        ({"loss": losses.FSP(), "student": ["0", "1"], "teacher": ["0"]}, "as many"),
        ({"student": "*"}, "both sides or on neither"),
        ({"student": "x*", "teacher": "*"}, r"no variable 'x\*'"),
        ({"teacher": {"output": -1}}, "numbers from 0"),
        ({"loss": losses.CRD(5)}, "both teacher= and target="),
        ({"loss": losses.ModelLoss()}, "takes no teacher="),
        ({"loss": losses.AT()}, "no positions"),
        ({"axes": "bxc"}, "one b"),
        ({"axes": "btc"}, "do not describe"),
        ({"axes": ("bc",)}, "one layout"),
        ({"vocabulary": 0}, "number of classes"),
        ({"vocabulary": 9}, "does not fit"),
        ({"weight": lambda step: None}, "not a finite number"),
    ],
)
def test_mistakes_leave_nothing_attached(arguments, message):
    merged = merge(tagger(8), tagger(5), torch.randn(2, 4))
    with pytest.raises(DistillError, match=message):
        merged.add_loss(**{"loss": losses.MSE(), "teacher": "output"} | arguments)
    assert not merged.terms.all()


def test_mistakes_in_schedules():
    for make in (
        lambda: schedules.Linear(0, 1, -1),
        lambda: schedules.Exponential(0, 1),
        lambda: schedules.Warmup(2.5),
    ):
        with pytest.raises(DistillError, match="steps|positive"):
            make()
    x = torch.randn(2, 4)
    merged = merge(tagger(8), tagger(5), x)
    merged.add_loss(losses.KD(), "output", "output", weight=schedules.Warmup(0.1))
    with pytest.raises(DistillError, match="'KD'.*merged.total_steps"):
        merged(x)
