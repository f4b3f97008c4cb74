"""From a row of a chat to its tokens, and to which of them are the assistant's answers."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from distill.data.labels import plain

Message = dict[str, Any]
# The columns of a question and its answer, in the usual spellings.
_PAIRS = ("prompt", "completion"), ("prompt", "response"), ("question", "answer")
# Stands in for an answer, to show where a template puts it. No text has these private characters.
_PLACEHOLDER = "\U000f0d15\U000f0711"
# More characters than a token has on average, in any usual text.
_TOKEN_CHARACTERS = 16


def messages_of(row: dict[str, Any]) -> list[Message]:
    """A row's messages, with plain keys and roles. A ValueError says what is wrong with them."""
    messages = row.get("messages")
    pair = next((pair for pair in _PAIRS if all(name in row for name in pair)), None)
    if messages is None and pair is not None:
        messages = [
            {"role": "user", "content": row[pair[0]]},
            {"role": "assistant", "content": row[pair[1]]},
        ]
    if not isinstance(messages, list) or not all(isinstance(x, dict) for x in messages):
        raise ValueError("it needs `messages`, a list; or `prompt` and `completion`")
    messages = [{plain(key): value for key, value in message.items()} for message in messages]
    for message in messages:
        if not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise ValueError("each message needs a `role` and a `content`, as text")
        message["role"] = plain(message["role"])
        says_nothing = not message["content"].strip() and len(message) == 2  # nor calls a tool
        if not message["role"] or (message["role"] == "assistant" and says_nothing):
            raise ValueError(f"a message is empty: {message}")
    return messages


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How long the start is that two sequences have in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class _Answer(NamedTuple):
    """Where an answer is in a chat's text, in characters."""

    start: int
    end: int
    # After `end` may come what closes the turn. A token that reaches beyond it is the next turn's.
    closed: int


class EncodedChat(NamedTuple):
    """A chat as a model learns from it."""

    ids: list[int]
    # The start and end of each answer in `ids`.
    answers: list[tuple[int, int]]
    # Whether the template kept the text of those answers.
    is_verbatim: bool


class ChatEncoder:
    """Tokenises a chat whole, as its template writes it, and keeps the first `length` tokens."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length

    def _text(self, messages: list[Message], prompts: bool = False) -> str:
        tokenizer = self._tokenizer
        if tokenizer.chat_template:
            options = {"tokenize": False, "add_generation_prompt": prompts}
            return str(tokenizer.apply_chat_template(messages, **options))
        ends = {"assistant": tokenizer.eos_token or "\n"}
        return "".join(x["content"] + ends.get(x["role"], "\n") for x in messages)

    def _answer(self, text: str, messages: list[Message], index: int) -> _Answer:
        """Finds the answer `messages[index]` in `text`, which is that of all the messages."""
        earlier, later = messages[:index], messages[index + 1 :]
        prompt = self._text(earlier, prompts=True)
        answered = self._text(messages[: index + 1]) if later else text
        if answered.startswith(prompt) and text.startswith(answered):
            return _Answer(len(prompt), len(answered), len(answered))
        # The prompt opens something that the answer lacks, such as <think>; or the template writes
        # a turn in another way once others follow it.
        with_placeholder = [*earlier, {"role": "assistant", "content": _PLACEHOLDER}]
        head, placed, tail = self._text(with_placeholder + later).partition(_PLACEHOLDER)
        before = prompt if text.startswith(prompt) else head
        end = len(text) - len(tail)
        if not (placed and text.startswith(before) and text.endswith(tail) and len(before) <= end):
            raise ValueError(
                f"message {index + 1} has no place of its own in the chat template's text; give "
                "one answer a row, or a tokeniser with another template"
            )
        closing = self._text(with_placeholder).partition(_PLACEHOLDER)[2]
        return _Answer(len(before), end, end + _shared_length(closing, tail))

    def _encoded(self, text: str) -> Any:
        """The tokens of as much of the text as gives well over `length` of them."""
        size = (self._length + 256) * _TOKEN_CHARACTERS
        options = {"return_offsets_mapping": True} if self._tokenizer.is_fast else {}
        while True:
            encoded = self._tokenizer(
                text[:size], add_special_tokens=False, verbose=False, **options
            )
            if size >= len(text) or len(encoded["input_ids"]) >= self._length + 256:
                return encoded
            size *= 2

    def _tokens_of(self, answer: _Answer, text: str, encoded: Any) -> tuple[int, int]:
        """The range of the tokens that hold any of the answer."""
        if "offset_mapping" not in encoded:  # a tokeniser in Python: count the tokens up to there
            ids = [self._encoded(text[:x])["input_ids"] for x in (answer.start, answer.closed)]
            start, end = (_shared_length(x, encoded["input_ids"]) for x in ids)
            return start, end
        offsets = encoded["offset_mapping"]
        start, closed = (
            bisect_right(offsets, place, key=lambda offset: offset[1])
            for place in (answer.start, answer.closed)
        )
        return start, max(closed, bisect_left(offsets, answer.end, key=lambda offset: offset[0]))

    def __call__(self, messages: list[Message]) -> EncodedChat:
        turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        if not turns:
            return EncodedChat([], [], is_verbatim=True)
        messages = messages[: turns[-1] + 1]  # nothing later has a label
        text = self._text(messages)
        encoded = self._encoded(text)
        ids, answers, is_verbatim = encoded["input_ids"][: self._length], [], True
        for index in turns:
            start, end = self._tokens_of(self._answer(text, messages, index), text, encoded)
            if start >= len(ids):
                break
            if start < end:
                answers.append((start, min(end, len(ids))))
            is_verbatim = is_verbatim and messages[index]["content"].strip() in text
        return EncodedChat(ids, answers, is_verbatim)
