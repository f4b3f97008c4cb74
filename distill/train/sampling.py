"""On-policy distillation: the student writes the answers, and the teacher judges its every token.

Agarwal et al., "On-Policy Distillation of Language Models" (2024).
"""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from distill.batch import IGNORED, LABELS, TEACHER, Batch
from distill.errors import ConfigError
from distill.graph import frozen

# In a batch: its labels are the student's own words, so no loss may take them for the truth.
SAMPLED = "sampled"


def check(student: Any, example: Batch, task: str, sharded: bool) -> None:
    faults = {
        "data for a language model": task != "language_model" or "input_ids" not in example,
        "a student with Hugging Face's generate()": not hasattr(student, "generate"),
        "one tokeniser for both models": any(
            key.startswith(TEACHER) and not torch.equal(x, example[key.removeprefix(TEACHER)])
            for key, x in example.items()
        ),
        "trainer.strategy=ddp": sharded,
    }
    for need in (need for need, is_missing in faults.items() if is_missing):
        raise ConfigError(f"trainer.on_policy needs {need}.")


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
    given, mask = (
        pad_sequence(x, True, padding_side="left")
        for x in (prompts, list(map(torch.ones_like, prompts)))
    )
    # The last prompt's end plus the longest answer may not pass the model's last position.
    most = getattr(student.config, "max_position_embeddings", None) or given.shape[1] + max(room)
    with frozen(student):
        written = student.generate(
            input_ids=given,
            attention_mask=mask,
            max_new_tokens=max(min(max(room), most - given.shape[1]), 1),
            pad_token_id=0,
            do_sample=True,
            top_k=0,
            top_p=1.0,
            temperature=1.0,
        )[:, given.shape[1] :]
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
    return {key: made.get(key.removeprefix(TEACHER), x) for key, x in batch.items()} | {
        SAMPLED: True
    }
