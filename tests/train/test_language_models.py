"""What training a decoder needs: no cache, and checkpoints of what trains."""

import copy
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from distill import DistillError, Trainer
from distill.callbacks import Callback
from distill.data import Splits
from distill.errors import Interrupted
from tests.by_hand import close
from tests.train.test_resume import at_step

transformers = pytest.importorskip("transformers")


def llama(seed, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_attention_heads=2, **sizes, **options)
    return transformers.LlamaForCausalLM(config)


def build(folder, student, **settings):
    ids = torch.randint(20, (8, 8), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row[: 8 - index % 3]} for index, row in enumerate(ids)]
    data = Splits(samples, validation=samples, task="language_model")
    settings = {"batch_size": 4, "epochs": 2, "progress": False, "device": "cpu"} | settings
    return Trainer(llama(0), student, data, output_dir=folder, **settings)


def test_recomputing_a_decoder_on_padded_batches_changes_nothing(tmp_path, device):
    students = llama(1), llama(1)
    sgd = partial(torch.optim.SGD, lr=0.1)
    for name, student, patterns in zip("ab", students, ([], ["model.layers.*"]), strict=True):
        build(tmp_path / name, student, recompute=patterns, optimizer=sgd, device=device).fit()
    close(*(student.state_dict() for student in students))
    assert students[1].config.use_cache


def with_lora(seed=1):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(seed), peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def test_a_lora_run_keeps_what_trains_and_resumes_only_on_the_same_base(tmp_path):
    make = partial(build, ema=0.9, baseline=True)
    unbroken, resumed = with_lora(), with_lora()
    make(tmp_path / "whole", unbroken).fit()
    with at_step(2, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(Interrupted):
        make(tmp_path / "broken", with_lora()).fit()
    with pytest.raises(DistillError, match="frozen ones are not those"):
        make(tmp_path / "broken", with_lora(seed=2)).fit(resume=True)
    make(tmp_path / "broken", resumed).fit(resume=True)
    close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    for path in tmp_path.glob("whole/checkpoints/*.safetensors"):
        assert all("lora_" in key for key in load_file(path) if "student." in key)
    again = make(tmp_path / "whole", with_lora())
    again.load("last")
    close(again.student.state_dict(), load_file(tmp_path / "whole/student.safetensors"))


def test_a_frozen_weight_that_is_changed_after_all_is_kept(tmp_path):
    class Nudge(Callback):
        def on_step_end(self, state):
            state.model.get_output_embeddings().weight.data += 0.01

    student = with_lora()
    again = copy.deepcopy(student)
    build(tmp_path, student, callbacks=[Nudge()]).fit()
    build(tmp_path, again).load("last")
    close(again.state_dict(), student.state_dict())
