"""The printout, the debug trace, errors' whereabouts, and the pictures."""

import logging
import pickle
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from distill import DistillError, losses, merge
from distill.errors import (
    InputError,
    MissingPackage,
    NonFiniteLoss,
    RecordingError,
    UnknownVariable,
)
from distill.graph.describe import describe_value
from distill.models import HRNet, ResNet, RowRNN
from tests.models import TwoCells
from tests.pruning.by_hand import Wired
from tests.pruning.test_sequences import TEXT_MODELS, sentences

SNAPSHOTS = Path(__file__).parent / "snapshots"
needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")


def loops():
    merged = merge(TwoCells(8), TwoCells(6), torch.randn(2, 5, 4))
    merged.add_loss(losses.MSE(), "cell[0]", "cell[0]", mask="mask", weight=0.5, name="state")
    return merged


def resnets():
    merged = merge(ResNet(56), ResNet(14, [8, 16, 32]), torch.randn(2, 3, 32, 32))
    merged.add_loss(losses.AT(), "stages.1", "stages.1.4", weight=1000)
    return merged


def odd_arguments():
    def wiring(m, x, nothing, flag, parts):
        return {"y": m.inner(x, None, parts["both"], "secret"), "n": 3}

    inner = Wired(
        lambda m, x, a, b, c: (m.layer(x + b[0]), None), layer=nn.Linear(2, 2, bias=False)
    )
    example = torch.ones(1, 2), None, True, {"both": [torch.ones(2, dtype=torch.int8), 0.5]}
    return merge(Wired(wiring, inner=inner), Wired(wiring, inner=inner), example)


@pytest.mark.parametrize("make", [loops, resnets, odd_arguments])
def test_printouts_are_as_their_snapshots(make):
    text = re.sub(r"\.py:\d+", ".py", str(make())) + "\n"
    assert text == (SNAPSHOTS / f"{make.__name__}.txt").read_text()


def test_resnet_50_fits_a_screen_and_filters_show_the_rest():
    models = pytest.importorskip("torchvision").models
    merged = merge(models.resnet50(), models.resnet50(), torch.randn(1, 3, 64, 64))
    merged.add_default_losses("labels")
    assert len(str(merged).splitlines()) <= 60
    everything = merged.describe("all")
    for name, variable in merged.variables.items():
        assert variable.kind == "input" or f" {name} " in everything
    assert "layer1.2 " in merged.describe(2) and "layer1.2.conv1" not in merged.describe(2)
    found = merged.describe(pattern="teacher_layer3.1.conv*")
    assert (
        "teacher_layer3.1.conv2.weight" in found
        and "bn1" not in found
        and "layer2" not in found.partition("losses")[0]
    )
    with pytest.raises(UnknownVariable, match="Nearest: layer3"):
        merged.describe(pattern="layr3")
    with pytest.raises(InputError, match="depth"):
        merged.describe(0)


def test_a_block_prints_on_one_line():
    assert re.fullmatch(
        r"teacher_loop: loop block in teacher_main, at .*models.py:\d+, copied \(.*\)",
        next(repr(x) for x in loops().blocks if x.name == "teacher_loop"),
    )


def test_a_sharded_tensor_shows_its_mesh_and_placement():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        merged = merge(
            nn.Linear(2, 4), nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 4)), torch.ones(1, 2)
        )
        fully_shard(merged.student[1], mesh=init_device_mesh("cpu", (1,)))
        assert (
            describe_value(merged.student[1].weight) == "[4, 4] float32 cpu mesh [0] Shard(dim=0)"
        )
        assert "cpu mesh [0] Shard(dim=0)" in str(merged)
    finally:
        torch.distributed.destroy_process_group()


def failing(m, x):
    state = x.new_zeros(len(x), 3)
    for step in x.unbind(1):
        state = m.part(state, step)
    return state


def joined(m, state, step):
    return m.layer(torch.cat([state, step], 1)) @ m.table[: len(step) + 1]


def fragile():
    return Wired(
        failing, part=Wired(joined, layer=nn.Linear(5, 3), table=nn.Parameter(torch.eye(3)))
    )


@pytest.mark.parametrize("role", ["recording", "student", "teacher"])
@pytest.mark.parametrize(
    ("shape", "module", "op"),
    [
        (
            (2, 4, 7),
            r"part.layer \(Linear\), given \[2, 10\] float32 cpu",
            r"F.linear\(input.*self.weight \[3, 5\]",
        ),
        (
            (1, 4, 2),
            r"part \(Wired\), given \[1, 3\] float32 cpu, \[1, 2\]",
            r"m.layer.* @ m.table.*m.table \[3, 3\]",
        ),
    ],
)
def test_an_error_names_the_model_block_module_op_shapes_and_line(role, shape, module, op):
    with pytest.raises(DistillError) as caught:
        merged = merge(
            fragile(), fragile(), torch.ones(shape if role == "recording" else (2, 4, 2))
        )
        merged.fetch("teacher_output" if role == "teacher" else "output", torch.ones(shape))
    error, line = caught.value, joined.__code__.co_firstlineno + 1
    parts = [
        f"the {'teacher' if role == 'teacher' else 'student'} fails.*RuntimeError: .*mat1 and mat2",
        rf"block: the loop at .*test_seeing.py:{failing.__code__.co_firstlineno + 2}",
        f"module: {module}",
        f"op: {op}",
        f"line: .*test_seeing.py:{line}$",
    ]
    assert re.search(".*\n  ".join(parts), str(error)), str(error)
    assert type(error.__cause__) is RuntimeError
    assert isinstance(error, RecordingError if role == "recording" else RuntimeError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_debug_trace_ends_at_the_op_that_fails(caplog):
    with caplog.at_level(logging.INFO, "distill"), pytest.raises(RecordingError):
        merge(fragile(), fragile(), torch.full((2, 4, 7), 0.125), debug=True)
    lines = [message.strip() for message in caplog.messages]
    assert lines[0] == "Recording the student on [2, 4, 7] float32 cpu"
    assert "part/cat gives [2, 10] float32 cpu" in lines and "0.125" not in caplog.text
    assert lines[-1].startswith("part.layer/linear takes [2, 10] float32 cpu, [3, 5] float32")


def test_the_switch_finds_the_first_variable_that_is_not_finite():
    def wiring(m, x):
        scores = m.first(x).masked_fill(x > 9, -torch.inf).softmax(1)
        for _ in range(3):
            scores = m.inner(scores * x)
        return m.last(scores)

    def make():
        inner = Wired(lambda m, x: (x * 1e20).abs())
        return Wired(wiring, first=nn.Linear(2, 2), inner=inner, last=nn.Linear(2, 2))

    x = torch.tensor([[10.0, 1.0]])
    merged = merge(nn.Linear(2, 2), make(), x, check_finite=True)
    merged.add_loss(losses.MSE(), "output", "output")
    with pytest.raises(
        NonFiniteLoss,
        match=r"'inner/mul' \[1, 2\] float32 cpu is the first to be infinite, in its call 1",
    ):
        merged(x)
    teacher = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    merged = merge(teacher, nn.Linear(2, 2), x, check_finite=True)
    merged.add_loss(
        lambda ours, theirs: (ours - theirs).sum() / ours.gt(1e9).sum(), "output", "output"
    )
    with pytest.raises(NonFiniteLoss, match="Every variable of the models is finite"):
        merged(x)
    teacher[1].bias.data[0] = torch.nan
    with pytest.raises(NonFiniteLoss, match="'teacher_1' .* NaN.*given NaN in 1.bias"):
        merged(x)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


NAMES = ["<script>x</script>", 'a"b\\"];\\N', "it's &amp; $x^{$"]


def hostile():
    def make():
        model = nn.Sequential()
        for width, name in enumerate(NAMES, 2):
            model.add_module(name, nn.Conv2d(width, width + 1, 1))
        return model

    merged = merge(make(), make(), torch.randn(4, 2, 3, 3))
    for name in NAMES:
        merged.add_loss(losses.MSE(), name, name, name=name)
    return merged


@pytest.mark.parametrize("has_dot", [pytest.param(True, marks=needs_dot), False])
def test_names_stay_text_in_every_output(has_dot, monkeypatch, tmp_path):
    merged, x = hostile(), torch.randn(4, 2, 3, 3)
    if not has_dot:
        monkeypatch.setenv("PATH", "")
        with pytest.raises(MissingPackage, match="Graphviz"):
            merged.diagram().save(tmp_path / "diagram.svg")
    page = Page(merged._repr_html_())
    assert "script" not in page.tags and ("svg" in page.tags) == has_dot
    assert all(name in page.text and name in str(merged) for name in NAMES)
    for figure in (merged.feature_maps(x), merged.similarity([x]).plot()):
        figure.savefig(tmp_path / "figure.svg")
        assert "script" not in Page((tmp_path / "figure.svg").read_text()).tags
    assert NAMES[0] in {op.origin for op in merged.training_graph(x).ops}


def edges(diagram):
    labels = dict(re.findall(r'^(\w+) \[label="([^"\\]*)', diagram.dot, re.MULTILINE))
    found = re.findall(r"^(\w+) -> (\w+)", diagram.dot, re.MULTILINE)
    return {(start[:2], labels[start], labels[end]) for start, end in found}


def test_the_diagram_follows_the_flow_and_links_each_loss_to_its_variables():
    def wiring(m, x):
        return m.head(m.left(x) + m.right(x))

    parts = {"left": nn.Linear(2, 3), "right": nn.Linear(2, 3), "head": nn.Linear(3, 1)}
    merged = merge(nn.Sequential(nn.Linear(2, 3)), Wired(wiring, **parts), torch.ones(1, 2))
    merged.add_loss(losses.MSE(), "right", "0")
    teacher = [("inputs", "0"), ("0", "output"), ("0", "MSE")]
    student = [(a, b) for x in ("left", "right") for a, b in (("inputs", x), (x, "/add"))]
    student += [("/add", "head"), ("head", "output"), ("right", "MSE")]
    assert edges(merged.diagram()) == {("m0", *x) for x in teacher} | {("m1", *x) for x in student}
    assert "loop: loop block, models.py" in loops().diagram().dot


@needs_dot
@pytest.mark.parametrize("case", ["bert", "hrnet", "long", "loop"])
def test_large_models_fold_to_a_few_boxes(case, tmp_path):
    make, example = {
        "bert": (lambda: TEXT_MODELS["bert"](num_hidden_layers=24), sentences(5)),
        "hrnet": (lambda: HRNet([4, 4, 4, 4, 4]), torch.ones(2, 3, 16, 16)),
        "long": (
            lambda: nn.Sequential(*(nn.Linear(n, n + 1) for n in range(2, 300))),
            torch.ones(1, 2),
        ),
        "loop": (lambda: RowRNN([], [4, 4]), torch.ones(1, 1, 300, 8)),
    }[case]
    merged = merge(make(), make(), example)
    merged.diagram().save(tmp_path / "diagram.svg")
    groups = ElementTree.parse(tmp_path / "diagram.svg").iter("{http://www.w3.org/2000/svg}g")
    assert 6 < sum(x.get("class") == "node" for x in groups) <= 60 >= len(str(merged).splitlines())


def test_the_heat_map_and_the_feature_maps_show_the_models_own_values():
    teacher, x = ResNet(14).eval(), torch.randn(16, 3, 8, 8)
    merged = merge(teacher, teacher, x)
    found = merged.similarity([x])
    assert [f"teacher_{name}" for name in found.student] == found.teacher and len(found.student) > 3
    assert found.matrix.diagonal().tolist() == pytest.approx([1] * len(found.student))
    assert found.matrix[0, -1] < 0.99
    with pytest.raises(InputError, match="nothing to draw"):
        merged.feature_maps(x)
    merged.add_loss(losses.AT(), "stem", "stem")
    energy = teacher.stem(x)[1].detach().square().mean(0)
    expected = (energy - energy.min()) / (energy.max() - energy.min())
    drawn = merged.feature_maps(x).axes[2].images[0].get_array()
    torch.testing.assert_close(torch.tensor(drawn.data), expected)
