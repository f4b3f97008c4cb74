"""On-policy distillation: the student writes the answers, and the teacher judges its every token.

Agarwal et al., "On-Policy Distillation of Language Models" (2024).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from distill.batch import IGNORED, LABELS, SAMPLED, TEACHER, Batch
from distill.callbacks.base import Callback, TrainState
from distill.errors import ConfigError
from distill.graph import frozen


class OnPolicy(Callback):
    """Trains a language model on its own samples in a `share` of the steps, evenly spaced."""

    def __init__(self, share: float) -> None:
        if not 0 <= share <= 1:
            raise ConfigError(f"The share of on-policy steps is from 0 to 1, not {share}.")
        self.share = share

    def check(self, state: TrainState) -> None:
        example = state.example
        has = {
            "data for a language model": state.task.label_kind == "inputs"
            and "input_ids" in example,
            "a student with Hugging Face's generate()": hasattr(state.model, "generate"),
            "one tokeniser for both models": all(
                torch.equal(example[key], example[_students_key(key)])
                for key in example
                if key.startswith(TEACHER)
            ),
            "trainer.strategy=ddp": not state.is_sharded,
        }
        if missing := [need for need, is_met in has.items() if not is_met]:
            raise ConfigError(f"trainer.on_policy needs {missing[0]}.")

    def on_batch(self, state: TrainState, batch: Batch) -> Batch:
        is_due = int((state.step + 1) * self.share) > int(state.step * self.share)
        return sampled(state.model, batch) if is_due and state.name == "student" else batch


def _students_key(key: str) -> str:
    return key.removeprefix(TEACHER).rpartition(":")[2]


@contextmanager
def _sampling_plainly(student: Any) -> Iterator[None]:
    """Generate from the model's own distribution, without its penalties, cut-offs or beams."""
    usual = student.generation_config
    plain = type(usual)(do_sample=True, top_k=0, pad_token_id=0, eos_token_id=usual.eos_token_id)
    # A LoRA model wraps the one that generates, and hands its settings down as it does so.
    before = [(vars(module), vars(module).get("generation_config")) for module in student.modules()]
    for attributes, config in before:
        if config is not None:
            attributes["generation_config"] = plain
    try:
        yield
    finally:
        for attributes, config in before:
            attributes.pop("generation_config", None)
            if config is not None:
                attributes["generation_config"] = config


def sampled(student: Any, batch: Batch) -> Batch:
    """Each sample up to its first label, or its first quarter, and then what the student says.

    That ends with its end-of-text token, or at the length that the sample had.
    """
    ids, labelled = batch["input_ids"], batch[LABELS] != IGNORED
    lengths = batch.get("attention_mask", torch.ones_like(ids)).sum(1)
    starts = labelled.int().argmax(1)
    starts = torch.where(starts > 0, starts, (lengths // 4).clamp(min=1))
    prompts = [row[:start] for row, start in zip(ids, starts.tolist(), strict=True)]
    room = (lengths - starts).clamp(min=1).tolist()
    prompt_ids, mask = (
        pad_sequence(x, True, padding_side="left")
        for x in (prompts, list(map(torch.ones_like, prompts)))
    )
    # The last prompt's end plus the longest answer may not pass the model's last position.
    longest = prompt_ids.shape[1]
    most = getattr(student.config, "max_position_embeddings", None) or longest + max(room)
    with frozen(student), _sampling_plainly(student):
        written = student.generate(
            input_ids=prompt_ids,
            attention_mask=mask,
            max_new_tokens=max(min(max(room), most - longest), 1),
        )[:, longest:]
    stops = student.generation_config.eos_token_id
    ended = torch.isin(written, ids.new_tensor([] if stops is None else stops)).int()
    counts = (ended.cumsum(1) - ended == 0).sum(1).tolist()
    answers = [
        row[: min(count, limit)] for row, count, limit in zip(written, counts, room, strict=True)
    ]
    pairs = list(zip(prompts, answers, strict=True))
    rows = [torch.cat(pair) for pair in pairs]
    labels = [torch.cat([torch.full_like(prompt, IGNORED), answer]) for prompt, answer in pairs]
    made = {
        "input_ids": pad_sequence(rows, True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), True),
        LABELS: pad_sequence(labels, True, IGNORED),
    }
    return {key: made.get(_students_key(key), x) for key, x in batch.items()} | {SAMPLED: True}
