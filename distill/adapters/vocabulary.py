"""Two language models' logits can be compared only where an id means one token in both."""

from collections.abc import Mapping
from typing import Any

from distill.errors import InputError, VocabularyMismatch

# Padding a table for speed adds at most this many rows, and at most this share of them.
_MOST_ROWS, _MOST_SHARE = 1024, 0.3


def is_padding(first: int, second: int) -> bool:
    """Whether two embedding tables could hold one vocabulary."""
    return abs(first - second) <= min(_MOST_ROWS, _MOST_SHARE * min(first, second))


def _tokens(tokenizer: Any) -> dict[int, str]:
    table = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else tokenizer
    if not isinstance(table, Mapping) or not table:
        raise InputError(
            f"A vocabulary is a tokeniser with get_vocab(), or a dict of token to id, not a "
            f"{type(tokenizer).__name__}."
        )
    return {index: token for token, index in table.items()}


def shared_vocabulary(student: Any, teacher: Any) -> int:
    """How many leading ids two tokenisers share. One may only have added tokens at the end."""
    student_tokens, teacher_tokens = _tokens(student), _tokens(teacher)
    size = min(max(student_tokens), max(teacher_tokens)) + 1
    if differing := [i for i in range(size) if student_tokens.get(i) != teacher_tokens.get(i)]:
        first = differing[0]
        raise VocabularyMismatch(
            f"The tokenisers disagree on {len(differing):,} of {size:,} ids: {first} is "
            f"{student_tokens.get(first)!r} for the student and {teacher_tokens.get(first)!r} for "
            "the teacher. Their logits cannot be compared. Use one tokeniser, or a loss on whole "
            "samples."
        )
    return size
