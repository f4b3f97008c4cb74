"""Data for language models, tokenised ahead: text packed to one length, and chats."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from distill.batch import IGNORED, LABELS, Batch
from distill.data.labels import plain
from distill.data.preprocess import Tokens
from distill.data.rows import lines_of, rows_of
from distill.data.splits import Splits, read_splits
from distill.data.spool import Spool
from distill.errors import DataError, InputError

# The columns of a question and its answer, in the usual spellings.
_PAIRS = ("prompt", "completion"), ("prompt", "response"), ("question", "answer")


def _tokenizer(given: Any, length: Any) -> Any:
    if type(length) is not int or length < 2:
        raise InputError(f"length is a number of tokens from 2, not {length!r}.")
    return Tokens(given).tokenizer


def _ids(tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return ids


def _blocks(path: Path, tokenizer: Any, length: int) -> Iterator[tuple[int, Any, int]]:
    waiting, count = list[int](), 0
    for number, line in enumerate(lines_of(path), 1):
        if line.strip():
            waiting += _ids(tokenizer, line.rstrip("\r\n") + "\n")
        whole = len(waiting) - len(waiting) % length
        for start in range(0, whole, length):
            count += 1
            yield number, waiting[start : start + length], length
        del waiting[:whole]
    if waiting and not count:
        raise DataError(f"{path} has {len(waiting)} tokens, fewer than length={length}.")


def _block(ids: list[int]) -> Batch:
    return {"input_ids": torch.tensor(ids)}


def packed_text(
    train: str,
    tokenizer: Any,
    validation: str | float | None = 0.05,
    test: str | None = None,
    length: int = 256,
) -> Splits:
    """The lines that are not empty, run together and cut into samples of `length` tokens.

    No sample has padding. The last few tokens, which fill none, are left out.
    """
    own = _tokenizer(tokenizer, length)

    def read(name: str) -> Spool:
        path = Path(name).expanduser()
        return Spool(path, _blocks(path, own, length), _block)

    found = read_splits(read, train, validation, test)
    return Splits(**found, task="language_model", tokenizer=own)


def _messages(row: dict[str, Any]) -> list[dict[str, str]]:
    pair = next((pair for pair in _PAIRS if all(name in row for name in pair)), None)
    given = row.get("messages")
    if given is None and pair is not None:
        given = [
            {"role": x, "content": row[name]}
            for x, name in zip(("user", "assistant"), pair, strict=True)
        ]
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise ValueError("it needs `messages`, a list; or `prompt` and `completion`")
    messages = [{plain(key): value for key, value in each.items()} for each in given]
    if not all(isinstance(each.get(key), str) for each in messages for key in ("role", "content")):
        raise ValueError("each message needs a `role` and a `content`, as text")
    for each in messages:
        is_answer = plain(each["role"]) == "assistant"  # which may hold a tool's call instead
        if not each["role"].strip() or (
            is_answer and not (each["content"].strip() or len(each) > 2)
        ):
            raise ValueError(f"a message is empty: {each}")
    return [each | {"role": plain(each["role"])} for each in messages]


def _turns(tokenizer: Any, messages: list[dict[str, str]]) -> Iterator[tuple[str, str]]:
    """The text before each of the assistant's messages, and the text up to its end."""

    def text(count: int, opens: bool) -> str:
        if tokenizer.chat_template:
            own = messages[:count]
            return str(
                tokenizer.apply_chat_template(own, tokenize=False, add_generation_prompt=opens)
            )
        ends = {"assistant": tokenizer.eos_token or "\n"}
        return "".join(x["content"] + ends.get(x["role"], "\n") for x in messages[:count])

    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index:
            yield text(index, True), text(index + 1, False)


def _chats(path: Path, tokenizer: Any, length: int) -> Iterator[tuple[int, Any, int]]:
    for number, row in rows_of(path, ()):
        ids, answers, done = list[int](), [], ""
        try:
            for before, after in _turns(tokenizer, _messages(row)):
                if not (before.startswith(done) and after.startswith(before)):
                    raise ValueError(
                        "the chat template rewrites earlier turns; give one turn a row"
                    )
                ids += _ids(tokenizer, before[len(done) :])
                start = len(ids)
                ids += _ids(tokenizer, after[len(before) :])
                answers.append((start, len(ids)))
                done = after
        except Exception as error:  # a template may raise anything
            raise DataError(f"{path}, row {number}: {error}.") from None
        if not answers or answers[0][0] >= length:
            raise DataError(f"{path}, row {number} has no answer within length={length} tokens.")
        yield number, (ids[:length], answers), min(len(ids), length)


def _chat(record: Any) -> Batch:
    ids = torch.tensor(record[0])
    labels = torch.full_like(ids, IGNORED)
    for start, end in record[1]:
        labels[start:end] = ids[start:end]
    return {"input_ids": ids, LABELS: labels}


def chat(
    train: str,
    tokenizer: Any,
    validation: str | float | None = 0.05,
    test: str | None = None,
    length: int = 1024,
) -> Splits:
    """Rows of `messages`, or of `prompt` and `completion`. Only the assistant's tokens have labels.

    They go through the tokeniser's chat template, if it has one, and are cut at `length` tokens.
    """
    records = partial(_chats, tokenizer=_tokenizer(tokenizer, length), length=length)

    def read(name: str) -> Spool:
        path = Path(name).expanduser()
        return Spool(path, records(path), _chat)

    found = read_splits(read, train, validation, test)
    return Splits(
        **found, task="language_model", padded=True, tokenizer=records.keywords["tokenizer"]
    )
