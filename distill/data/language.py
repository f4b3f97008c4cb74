"""Readers for language models, which tokenise ahead: text packed to one length, and chats."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from distill.batch import IGNORED, LABELS, Batch
from distill.data.chats import ChatEncoder, messages_of
from distill.data.preprocess import Tokens
from distill.data.rows import TextFile, rows_of
from distill.data.splits import Splits, read_splits
from distill.data.spool import Record, Spool
from distill.errors import DataError, InputError

# About so many characters are tokenised at once, since a tokeniser takes some 200 bytes for each.
_PIECE = 2**16
# How far on each side of a cut a tokeniser is taken to look.
_CONTEXT = 256


def _tokenizer(name_or_tokenizer: Any, length: int) -> Any:
    if type(length) is not int or length < 2:
        raise InputError(f"length is a number of tokens from 2, not {length!r}.")
    return Tokens(name_or_tokenizer).tokenizer


def _ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return list(encoded["input_ids"])


def _cut(tokenizer: Any, text: str) -> tuple[int, int]:
    """A place near the end of `text` between two tokens, and how many tokens its context has.

    It is where a word ends, if there is such a place. Failing any, a token is cut in two.
    """
    places = range(len(text) - _CONTEXT, len(text) - 2 * _CONTEXT, -1)
    for place in sorted(places, key=lambda x: text[x] != " " or text[x - 1].isspace()):
        start = place - _CONTEXT
        before, across = _ids(tokenizer, [text[start:place], text[start : place + _CONTEXT]])
        if across[: len(before)] == before:
            break
    return place, len(before)


def _passages(file: TextFile, tokenizer: Any) -> Iterator[tuple[int, str, int]]:
    """The lines that are not empty, each with its number and how many of its tokens to skip.

    A long line comes in parts. Each repeats the end of the one before, so that its first word is
    tokenised as in the whole line, and the tokens of that context are the ones to skip.
    """
    number, text, skipped = 1, "", 0
    for piece in file.pieces(_PIECE):
        text += piece
        if text.endswith("\n"):
            if skipped or text.strip():
                yield number, text, skipped
            number, text, skipped = number + 1, "", 0
        elif len(text) >= _PIECE:
            place, context_tokens = _cut(tokenizer, text)
            yield number, text[:place], skipped
            text, skipped = text[place - _CONTEXT :], context_tokens
    if skipped or text.strip():
        yield number, text + "\n", skipped


def _grouped(passages: Iterable[tuple[int, str, int]]) -> Iterator[list[tuple[int, str, int]]]:
    """Short passages together, since a tokeniser is quicker on many at once."""
    group, size = [], 0
    for passage in passages:
        group.append(passage)
        size += len(passage[1])
        if size >= _PIECE // 4:
            yield group
            group, size = [], 0
    if group:
        yield group


def _blocks(file: TextFile, tokenizer: Any, length: int) -> Iterator[Record]:
    waiting, total = list[int](), 0
    for group in _grouped(_passages(file, tokenizer)):
        encoded = _ids(tokenizer, [text for _, text, _ in group])
        for (number, _, skipped), ids in zip(group, encoded, strict=True):
            waiting += ids[skipped:]
            total += len(ids) - skipped
            whole = len(waiting) - len(waiting) % length
            for start in range(0, whole, length):
                yield number, waiting[start : start + length], length
            del waiting[:whole]
    if 0 < total < length:
        raise DataError(f"{file.path} has {total} tokens, fewer than length={length}.")


def _block(ids: list[int]) -> Batch:
    return {"input_ids": torch.tensor(ids)}


def packed_text(
    train: str,
    tokenizer: Any,
    validation: str | float | None = 0.05,
    test: str | None = None,
    length: int = 256,
    encoding: str = "utf-8",
) -> Splits:
    """Reads the lines that are not empty, run together and cut into samples of `length` tokens.

    No sample has padding. The last few tokens, which fill none, are left out.
    """
    tokenizer = _tokenizer(tokenizer, length)

    def read(name: str) -> Spool:
        file = TextFile(Path(name).expanduser(), encoding)
        return Spool(file.path, _blocks(file, tokenizer, length), _block)

    datasets = read_splits(read, train, validation, test)
    return Splits(**datasets, task="language_model", tokenizer=tokenizer)


def _chat(value: tuple[list[int], list[tuple[int, int]]]) -> Batch:
    ids = torch.tensor(value[0])
    labels = torch.full_like(ids, IGNORED)
    for start, end in value[1]:
        labels[start:end] = ids[start:end]
    return {"input_ids": ids, LABELS: labels}


def chat(
    train: str,
    tokenizer: Any,
    validation: str | float | None = 0.05,
    test: str | None = None,
    length: int = 1024,
    encoding: str = "utf-8",
    quoted: bool | None = None,
) -> Splits:
    """Reads rows of `messages`, or of `prompt` and `completion`. Only the answers have labels.

    They go through the tokeniser's chat template, if it has one, and are cut at `length` tokens.
    `quoted` is as for `table`.
    """
    tokenizer = _tokenizer(tokenizer, length)
    encode, notes = ChatEncoder(tokenizer, length), []

    def records(file: TextFile) -> Iterator[Record]:
        rewritten = 0
        for number, row in rows_of(file, (), quoted):
            where = f"{file.path}, row {number}"
            try:
                ids, answers, is_verbatim = encode(messages_of(row))
            except Exception as error:  # a template may raise anything
                raise DataError(f"{where}: {error}.") from None
            if not answers:
                raise DataError(f"{where} has no answer within length={length} tokens.")
            if not is_verbatim:
                rewritten += 1
            yield number, (ids, answers), len(ids)
        if rewritten:
            notes.append(
                f"{file.path}: the chat template changes an answer's text in {rewritten:,} rows, "
                "as one that drops reasoning does. The student learns the template's text."
            )

    def read(name: str) -> Spool:
        file = TextFile(Path(name).expanduser(), encoding)
        return Spool(file.path, records(file), _chat)

    datasets = read_splits(read, train, validation, test)
    return Splits(
        **datasets, task="language_model", padded=True, tokenizer=tokenizer, notes=tuple(notes)
    )
