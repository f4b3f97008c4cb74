"""Plans in files, and sensitivity."""

import json
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import distill
from distill.errors import InputError, WriteError
from distill.models import ResNet, ViT, save_weights
from distill.pruning import Plan
from tests.by_hand import close
from tests.pruning.by_hand import Wired
from tests.pruning.test_choices import flops, mlp

REBUILD = """
import pickle, sys, torch
from safetensors.torch import load_file, save_file
from distill.models import ViT, load_weights
from distill.pruning import Plan

pickle.load = pickle.loads = pickle.Unpickler = torch.load = None
student = Plan.load("plan.json").apply(ViT(32, 4, 4, side=8))
load_weights(student, "student.safetensors")
save_file({"y": student.eval()(load_file("x.safetensors")["x"])}, "y.safetensors")
"""
# As the first release wrote it.
VERSION_1 = (
    '{"format":"distill.plan","version":1,"kept":{"0.weight":{"0":[1,3]},"0.bias":{"0":[1,3]},'
    '"2.weight":{"1":[1,3]}},"unsaved":{},"shapes":{"0.weight":[4,2],"0.bias":[4],'
    '"2.weight":[3,4]},"sizes":{"0.out_features":2,"2.in_features":2},"layers":{},'
    '"depths":{},"lists":{}}'
)


def test_a_new_process_rebuilds_the_student_without_pickle(tmp_path):
    from safetensors.torch import load_file

    x = torch.randn(2, 3, 8, 8)
    pruned = distill.prune(ViT(32, 4, 4, side=8), x, 0.5, layers=0.5)
    pruned.plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == pruned.plan
    save_weights(pruned.model, tmp_path / "student.safetensors")
    save_weights({"x": x}, tmp_path / "x.safetensors")
    subprocess.run([sys.executable, "-c", REBUILD], cwd=tmp_path, check=True)
    close(load_file(tmp_path / "y.safetensors")["y"], pruned.model.eval()(x).detach())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_however_an_editor_saved_it(tmp_path, encoding):
    (tmp_path / "plan").write_text(
        json.dumps(json.loads(VERSION_1), indent=2), encoding, newline="\r\n"
    )
    model = mlp(2, 4, 3)
    student = Plan.load(tmp_path / "plan").apply(model)
    assert student[2].in_features == 2 and torch.equal(student[0].weight, model[0].weight[1::2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "format version 2"),
        ('"version":1', '"version":true', "damaged: its version is True"),
        ("distill.plan", "other", "is no pruning plan"),
        ('"lists":{}}', "", "damaged: it is cut short"),
        ('"lists":{}}', "\0" * 11, "damaged: it is cut short"),
        ('"lists"', '"more"', "damaged: it has an unknown entry 'more'"),
        ('"unsaved":{}', '"unsaved":[]', "damaged: 'unsaved' is no mapping"),
        *(
            ("[1,3]", indices, "damaged: '0.weight' of shape .4, 2. keeps indices on axis 0")
            for indices in '[1,4] [3,1] [1,1] [-1,3] [1.0,3] [true,3] [] [[1]] "13" null'.split()
        ),
        ('{"1":', '{"2":', "damaged: '2.weight' .* on axis 2"),
        ('{"1":', '{"-1":', "damaged: '2.weight' .* on axis -1"),
        ('{"1":[1,3]}', "[1,3]", "damaged: '2.weight' needs a shape, and a mapping"),
        ('"0.bias":[4],', "", "damaged: '0.bias' needs a shape"),
        ("[4,2]", '[4,"2"]', "damaged: '0.weight' has a size that is no whole number"),
        ('"2.in_features":2', '"2.in_features":"2"', "damaged: '2.in_features' has a size"),
        ('"2.in_features":2', '"2.in_features":-2', "damaged: '2.in_features' has a size"),
        ("2.in_features", "2.forward", "no size '2.forward'"),
        ("[4,2]", "[4,5]", r"'0.weight' is \[4, 2\], not \[4, 5\]"),
        ('"layers":{}', '"layers":{"b":[0]}', "damaged: 'b' keeps the layers"),
        ('{},"depths":{}', '{"b":[2]},"depths":{"b":2}', "damaged: 'b' keeps the layers"),
        ('{},"depths":{}', '{"b":[0]},"depths":{"b":2}', "'b' should have 2 layers"),
        ('"lists":{}', '"lists":{"kinds":[0,0]}', "damaged: 'kinds' keeps the entries"),
        ('"lists":{}', '"lists":{"kinds":[0,2]}', "does not fit: 'kinds' has 2 entries"),
    ],
)
def test_a_damaged_or_foreign_plan_is_refused(tmp_path, old, new, message):
    (tmp_path / "plan").write_text(VERSION_1.replace(old, new))
    model = mlp(2, 4, 3)
    model.kinds = ["full", "sliding"]
    with pytest.raises(InputError, match=message):
        Plan.load(tmp_path / "plan").apply(model)


def test_a_saved_plan_is_version_1_with_a_checksum_that_an_edit_must_delete(tmp_path):
    path = tmp_path / "plan"
    path.write_text(VERSION_1)
    plan = Plan.load(path)
    entries = json.loads(plan.to_json())
    assert entries == json.loads(VERSION_1) | {"checksum": "729e8ecff46da34b"}
    path.write_text(json.dumps(entries, indent=2, sort_keys=True), "utf-16", newline="\r\n")
    assert Plan.load(path) == plan
    entries = json.loads(plan.to_json().replace("[1,3]", "[1,2]"))
    path.write_text(json.dumps(entries))
    with pytest.raises(InputError, match='damaged: it does not match its "checksum"'):
        Plan.load(path)
    del entries["checksum"]
    path.write_text(json.dumps(entries))
    assert Plan.load(path).kept["0.bias"] == {0: [1, 2]}


@st.composite
def corrupted(draw, content):
    """The bytes cut short, with a zeroed stretch, or with some replaced, dropped or added."""
    start = draw(st.integers(0, len(content) - 1))
    end = draw(st.sampled_from([start, start + 1, start + 1, start + 8, len(content)]))
    text = st.text('0123456789-.e",:[]{} ', max_size=2).map(str.encode)
    patch = draw(st.just(bytes(end - start)) | st.binary(max_size=2) | text)
    return content[:start] + patch + content[end:]


def seeded_cases(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def test_a_corrupted_plan_is_refused_or_still_the_same_plan(tmp_path):
    path = tmp_path / "plan"
    path.write_text(VERSION_1)
    plan = replace(Plan.load(path), layers={"a": [0, 2]}, depths={"a": 4}, lists={"b": [0, 2]})

    @seeded_cases(300)
    @given(corrupted(plan.to_json().encode()))
    def check(content):
        path.write_bytes(content)
        with suppress(InputError):
            assert Plan.load(path) == plan

    check()


def test_no_changed_digit_of_a_saved_plan_goes_unnoticed(tmp_path):
    text = distill.prune(mlp(2, 16, 3), torch.randn(1, 2)).plan.to_json()
    for digit in re.finditer(r"\d", text):
        changed = str((int(digit[0]) + 1) % 10)
        (tmp_path / "plan").write_text(text[: digit.start()] + changed + text[digit.end() :])
        with pytest.raises(InputError):
            Plan.load(tmp_path / "plan")


def test_a_plan_is_not_applied_twice():
    pruned = distill.prune(mlp(2, 8, 3), torch.randn(1, 2))
    with pytest.raises(InputError, match="does not fit"):
        pruned.plan.apply(pruned.model)
    pruned = distill.prune(ResNet(20), torch.randn(1, 3, 8, 8), layers={"stages.1": [0, 1]})
    with pytest.raises(InputError, match="does not fit"):
        pruned.plan.apply(pruned.model)


class Problem:
    """Two paths of one size. The second hardly matters."""

    def __init__(self):
        paths = nn.ModuleDict({"a": mlp(4, 32, 4), "<b$1$>": mlp(4, 32, 4)})
        self.model = Wired(lambda m, x: m.paths["a"](x) + 0.01 * m.paths["<b$1$>"](x), paths=paths)
        self.x, self.calls, self.stop = torch.randn(64, 4), 0, None
        self.y = self.model(self.x).detach()

    def error(self, model):
        self.calls += 1
        if self.calls == self.stop:
            raise KeyboardInterrupt
        return 1 + (model(self.x) - self.y).square().mean()

    def measured(self, **options):
        return distill.sensitivity(self.model, self.x, self.error, lower_is_better=True, **options)


def test_sensitivity_scores_each_group_alone_and_spends_a_budget_where_it_harms_least(tmp_path):
    problem = Problem()
    found = problem.measured()
    assert found.baseline == 1 and list(found.scores) == ["paths.a.0", "paths.<b$1$>.0"]
    for name, curve in found.scores.items():
        assert list(curve) == [0.25, 0.5, 0.75]
        alone = distill.prune(problem.model, problem.x, {name: 0.5}).model
        assert curve[0.5] == pytest.approx(problem.error(alone).item())
    ratios = found.ratios(flops=0.5)
    assert ratios == {"paths.a.0": 0.25, "paths.<b$1$>.0": 0.75}
    pruned = distill.prune(problem.model, problem.x, ratios)
    assert pruned.plan == found.prune(flops=0.5).plan
    assert flops(pruned.model, problem.x) == flops(problem.model, problem.x) / 2
    higher = distill.sensitivity(problem.model, problem.x, lambda x: -problem.error(x))
    assert higher.ratios(flops=0.5) == ratios
    with pytest.raises(InputError, match="cannot be met"):
        found.ratios(flops=0.1)
    assert "paths.a.0" in str(found) and "75%" in str(found)
    figure = found.plot(tmp_path / "plot.svg")
    assert [x.get_text() for x in figure.axes[0].get_yticklabels()] == list(found.scores)
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


def test_a_stopped_analysis_goes_on_and_a_stale_one_is_refused(tmp_path):
    problem, file = Problem(), tmp_path / "scores.json"
    whole = problem.measured().scores
    problem.calls, problem.stop = 0, 6
    with pytest.raises(KeyboardInterrupt):
        problem.measured(file=file)
    problem.calls, problem.stop = 0, None
    assert problem.measured(file=file).scores == whole and problem.calls == 1 + 2
    saved = file.read_text()
    problem.y += 1
    with pytest.raises(InputError, match="scored 1 for"):
        problem.measured(file=file)
    with torch.no_grad():
        problem.model.paths["a"][0].weight[0, 0] += 1
    with pytest.raises(InputError, match="other weights"):
        problem.measured(file=file)
    assert file.read_text() == saved
    with pytest.raises(WriteError):
        problem.measured(file=tmp_path / "no folder" / "scores.json")


def test_a_score_of_nan_counts_as_the_worst(tmp_path):
    problem = Problem()

    def score(model):
        return float("nan") if model.paths["<b$1$>"][0].out_features < 24 else -problem.error(model)

    for _ in range(2):
        found = distill.sensitivity(problem.model, problem.x, score, file=tmp_path / "scores")
        assert found.ratios(flops=0.5) == {"paths.a.0": 0.75, "paths.<b$1$>.0": 0.25}


@pytest.mark.parametrize(
    ("evaluate", "options", "message"),
    [
        (3, {}, "evaluate is a function"),
        (lambda model: {"accuracy": 1}, {}, "one number"),
        (lambda model: 1, {"ratios": 0.5}, "a list of shares"),
        (lambda model: 1, {"groups": "nothing"}, "No group"),
        (lambda model: 1, {"importanse": "taylor"}, "Nearest: importance"),
    ],
)
def test_mistakes_in_sensitivity_are_named(evaluate, options, message):
    with pytest.raises(InputError, match=message):
        distill.sensitivity(mlp(2, 8, 3), torch.randn(1, 2), evaluate, **options)


def test_scores_from_other_batches_are_refused_but_a_file_that_names_none_opens(tmp_path):
    problem, file = Problem(), tmp_path / "scores.json"
    scores = problem.measured(file=file, batches=[problem.x[:8]]).scores
    with pytest.raises(InputError, match="other batches"):
        problem.measured(file=file, batches=[problem.x[8:16]])
    saved = json.loads(file.read_text())
    del saved["batches"], saved["checksum"]
    file.write_text(json.dumps(saved))
    problem.calls = 0
    assert problem.measured(file=file, batches=[problem.x[:8]]).scores == scores
    assert problem.calls == 1


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"baseline": "1"}, "'baseline' is missing, or of the wrong type"),
        ({"scores": []}, "'scores' is missing, or of the wrong type"),
        ({"model": None}, "'model' is missing, or of the wrong type"),
        ({"scores": {"paths.c.0": {}}}, "the model has no group 'paths.c.0'"),
        ({"scores": {"paths.a.0": [1.5]}}, "the scores of 'paths.a.0' are not all numbers"),
        ({"scores": {"paths.a.0": {"8": True}}}, "the scores of 'paths.a.0' are not all numbers"),
        ({"scores": {"paths.a.0": {"32": 1.5}}}, "'paths.a.0' cannot lose 32 of its 32 parts"),
        ({"scores": {"paths.a.0": {"-8": 1.5}}}, "'paths.a.0' cannot lose -8 of its 32 parts"),
        ({"checksun": "0"}, "it has an unknown entry 'checksun'"),
    ],
)
def test_a_damaged_sensitivity_file_is_refused_without_a_checksum_too(tmp_path, entries, message):
    problem, file = Problem(), tmp_path / "scores.json"
    problem.measured(file=file, ratios=[0.5])
    saved = json.loads(file.read_text())
    del saved["checksum"]
    file.write_text(json.dumps(saved | entries))
    with pytest.raises(InputError, match=f"scores.json' is damaged: {message}"):
        problem.measured(file=file, ratios=[0.5])


def test_a_corrupted_sensitivity_file_is_refused_and_kept_or_gives_the_same_scores(tmp_path):
    problem, file = Problem(), tmp_path / "scores.json"
    scores, whole = problem.measured(file=file).scores, file.read_bytes()
    file.write_bytes(whole.replace(b'"baseline":1.0', b'"baseline": 1'))
    assert file.read_bytes() != whole and problem.measured(file=file).scores == scores
    file.write_bytes(whole.replace(b'"8":1.', b'"8":2.'))
    with pytest.raises(InputError, match="checksum"):
        problem.measured(file=file)

    @seeded_cases(50)
    @given(corrupted(whole))
    def check(content):
        file.write_bytes(content)
        try:
            assert problem.measured(file=file).scores == scores
        except InputError:
            assert file.read_bytes() == content

    check()
