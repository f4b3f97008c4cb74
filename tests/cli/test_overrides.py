"""Keys without `+`, typos in them, and terms that are added to the default losses."""

import pytest

pytest.importorskip("hydra")

from omegaconf import OmegaConf

from tests.cli.test_main import QUICK, refusal, write

pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
MODELS = ("teacher=timm", "teacher.name=a", "student=huggingface", "student.name=b")
NEW_KEYS = {
    "teacher.pretrain.epochs": 3,
    "teacher.allow_untrained": True,
    "teacher.preprocess.size": 96,
    "student.num_hidden_layers": 4,
    "student.n_head": 2,
    "student.lora.r": 2,
    "data.augment.copies": 8,
    "data.void": 255,
    "losses.mine.loss._target_": "distill.losses.MSE",
    "stages.x.epochs": 2,
    "metrics.x._target_": "a.b",
    "optimizer.betas": [0.8, 0.9],
    "optimizer.lr": 0.5,
    "scheduler._target_": "torch.optim.lr_scheduler.CosineAnnealingLR",
    "trainer.epochs": 7,
}
EXTRA = ("losses.extra.loss._target_=distill.losses.L1", "losses.extra.teacher=output")


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_a_key_is_set_with_or_without_a_plus(distill, configs, capsys, plus):
    typed = [*MODELS, *(f"{plus}{key}={value}" for key, value in NEW_KEYS.items())]
    jobs = [*configs(*typed), *configs("--multirun", *typed, "seed=0,1")]
    capsys.readouterr()
    distill("--cfg", "job", *typed)
    assert len(jobs) == 3
    for config in [OmegaConf.create(capsys.readouterr().out), *map(OmegaConf.structured, jobs)]:
        assert {key: OmegaConf.select(config, key) for key in NEW_KEYS} == NEW_KEYS


def test_a_new_key_is_swept_and_is_taken_on_resume(distill, configs):
    assert [job.data["void"] for job in configs("-m", "data.void=3,4")] == [3, 4]
    distill("output_dir=run", "+optimizer.eps=0.001", "baseline=false", *QUICK)
    for plus in ("", "+"):
        assert configs("resume=run", f"{plus}optimizer.eps=0.001")[0].optimizer["eps"] == 0.001
        assert configs("resume=run", "command=evaluate", f"{plus}data.void=3")[0].data["void"] == 3
    with pytest.raises(SystemExit, match="Nearest: augment"):
        configs("resume=run", "command=evaluate", "data.augmnet.flip=true")


TYPOS = {
    "sead=3": "'sead'. Nearest: seed",
    "experimnet=digits": "Nearest: experiment",
    "techer.weights=a": "'techer'. Nearest: teacher",
    "trainer.epoch=3": "'trainer.epoch'. Nearest: epochs",
    "export.fromat=onnx": "Nearest: format",
    "teacher.pretrian.epochs=3": "'teacher.pretrian'. Nearest: pretrain",
    "teacher.weights=a teacher.pretrain.epoch=3": "'teacher.pretrain.epoch'. Nearest: epochs",
    "teacher.preprocess.sise=3": "'teacher.preprocess.sise'. Nearest: size",
    "student.pretrain.epochs=3": "teacher.pretrain",
    # This model takes any keyword, and ignores it.
    "student=torchvision student.name=convnext_tiny student.wieghts=a": "Nearest: weights",
    "student=pruned student.flop=0.5": "Nearest: flops",
    "data.viod=255": "'data.viod'. Nearest: void",
    "data.augment.flpi=true": "'data.augment.flpi'. Nearest: flip",
    "optimizer.beats=[0.8,0.9]": "'optimizer.beats'. Nearest: betas",
    "scheduler=constant scheduler.facter=1": "Nearest: factor",
    "scheduler.T_max=3": "_target_",
    "losses.stat.weight=3": "'losses.stat'. Nearest: state",
    "losses.stat=null": "'losses.stat'. Nearest: state",
    "losses.state.wieght=1": "Nearest: weight",
    "losses.logits.loss.temprature=1": "Nearest: temperature",
    "losses=auto losses.auto.bathces=1": "Nearest: batches",
    "losses=auto losses.logits.weight=1": "losses.yaml",
    "stages.x.epoch=2": "'stages.x.epoch'. Nearest: epochs",
    "metrics.x.target=a.b": "metrics.x._target_=",
}


@pytest.mark.parametrize("typed", TYPOS)
def test_a_typo_is_refused_with_the_nearest_key(distill, tmp_path, typed):
    assert TYPOS[typed] in refusal(distill, tmp_path, *QUICK, *typed.split())


def experiment(folder, text):
    write(folder / "mine/experiment/x.yaml", "# @package _global_\n" + text)
    return "--config-dir", "mine", "experiment=x"


def test_a_mistyped_stage_is_no_new_stage(configs, tmp_path):
    chosen = experiment(tmp_path, "stages: {hints: {epochs: 1}, stage1: {}}")
    with pytest.raises(SystemExit, match=r"Nearest: hints.*put a \+"):
        configs(*chosen, "stages.hnits.epochs=2")
    (config,) = configs(*chosen, "+stages.hnits.epochs=2", "stages.stage2.epochs=2")
    assert list(config.stages) == ["hints", "stage1", "hnits", "stage2"]


DIGITS = ["labels", "logits", "first_state", "state"]


@pytest.mark.parametrize(
    ("file", "typed", "terms"),
    [
        (None, (), DIGITS),
        (None, MODELS, ["auto"]),
        (None, ("losses=auto",), ["auto"]),
        (None, (*MODELS, "losses=kd"), ["logits", "labels"]),
        (None, (*MODELS, "losses.auto=null"), []),
        (None, ("experiment=fashion_vit", "losses.auto=null"), []),
        (None, ("~losses.state",), DIGITS[:3]),
        ("student: {_target_: a.b}", (), ["auto"]),
        ("seed: 1", (), DIGITS),
        ("losses: {state: {weight: 2}}", (), DIGITS),
        ("student: {_target_: a.b}\nlosses: {mine: {loss: {_target_: a.c}}}", (), ["mine"]),
    ],
)
def test_a_term_from_the_shell_adds_to_the_losses(configs, tmp_path, file, typed, terms):
    chosen = experiment(tmp_path, file) if file else ()
    for added in ((), EXTRA, ["+" + text for text in EXTRA]):
        (config,) = configs(*chosen, *typed, *added)
        names = [name for name, term in config.losses.items() if term is not None]
        assert names == ([*terms, "extra"] if added else terms)
