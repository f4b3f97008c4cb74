"""Chats and packed text get the ids that the tokeniser gives for the whole text."""

import json
import random

import pytest

from distill.data import chat, language, packed_text
from distill.errors import DataError
from tests.data.test_readers import samples, written

transformers = pytest.importorskip("transformers")

PROMPT = "{% if add_generation_prompt %}<assistant>OPENS{% endif %}"
TURNS = "{% for m in messages %}<{{ m.role }}>CONTENT</s>{% endfor %}"
PLAIN = TURNS.replace("CONTENT", "{{ m.content }}") + PROMPT.replace("OPENS", "")
# Each template, and what it makes of the answers "<think>so</think>yes" and "<b>no".
TEMPLATES = {
    "plain": (PLAIN, ["<think>so</think>yes</s>", "<b>no</s>"]),
    "opens_think": (
        TURNS.replace("CONTENT", "{{ m.content }}") + PROMPT.replace("OPENS", "<think>"),
        ["so</think>yes</s>", "<b>no</s>"],
    ),
    "drops_earlier_reasoning": (
        TURNS.replace("CONTENT", "{{ m.content if loop.last else m.content.split('k>')[-1] }}")
        + PROMPT.replace("OPENS", ""),
        ["yes</s>", "<b>no</s>"],
    ),
    "marks_the_end": (
        PLAIN + "{% if not add_generation_prompt %}<unk>{% endif %}",
        ["<think>so</think>yes</s>", "<b>no</s><unk>"],
    ),
    "moves_the_system_prompt": (
        "{% for m in messages[1:] %}<{{ m.role }}>"
        "{{ messages[0].content if loop.revindex < 3 and m.role == 'user' else '' }}"
        "{{ m.content }}</s>{% endfor %}" + PROMPT.replace("OPENS", ""),
        ["<think>so</think>yes</s>", "<b>no</s>"],
    ),
}
MESSAGES = [
    {"role": role, "content": content}
    for role, content in [
        ("system", "be brief"),
        ("user", "yes or no"),
        ("assistant", "<think>so</think>yes"),
        ("user", "no"),
        ("assistant", "<b>no"),
    ]
]


def sentencepiece(template=None):
    """It puts a space before any text, so that the ids of parts are not those of the whole."""
    merges = [("▁", "y"), ("e", "s"), ("▁y", "es"), ("n", "o"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *"▁\nabcdefghijklmnopqrstuvwxyz<>/", *map("".join, merges)]
    tokenizer = transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges
    )
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def read_chat(folder, tokenizer, messages=MESSAGES, **options):
    path = written(folder, "a.jsonl", json.dumps({"messages": messages}))
    return chat(path, tokenizer, None, **options)


def answers_in(sample, tokenizer):
    labels = sample["labels"].tolist()
    tokens = ["|" if x < 0 else tokenizer.convert_ids_to_tokens(x) for x in labels]
    return [answer for answer in "".join(tokens).split("|") if answer]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_has_its_templates_ids_and_labels_on_its_answers(tmp_path, name):
    template, answers = TEMPLATES[name]
    tokenizer = sentencepiece(template)
    splits = read_chat(tmp_path, tokenizer)
    expected = tokenizer.apply_chat_template(MESSAGES, return_dict=True)["input_ids"]
    assert splits.train[0]["input_ids"].tolist() == expected
    assert answers_in(splits.train[0], tokenizer) == answers
    assert bool(splits.notes) == (name == "drops_earlier_reasoning")


def test_a_tokeniser_without_offsets(tmp_path):
    tokenizer = transformers.ByT5Tokenizer(chat_template=PLAIN)
    assert answers_in(read_chat(tmp_path, tokenizer).train[0], tokenizer) == TEMPLATES["plain"][1]


def test_a_template_that_leaves_out_an_answer_is_refused(tmp_path):
    with pytest.raises(DataError, match="row 1: message 3 has no place"):
        read_chat(tmp_path, sentencepiece(PLAIN.replace("in messages", "in messages[-2:]")))


def test_a_long_answer_is_cut_at_length(tmp_path):
    tokenizer = sentencepiece(PLAIN)
    messages = [MESSAGES[1], {"role": "assistant", "content": "yes no " * 2000}, *MESSAGES[3:]]
    sample = read_chat(tmp_path, tokenizer, messages, length=20).train[0]
    expected = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"][:20]
    assert sample["input_ids"].tolist() == expected and sample["labels"][-1] == expected[-1]


@pytest.mark.parametrize("words", [["yes", " ", "no", " yes", "   ", "</s>"], ["yes", "no", "e"]])
def test_a_long_line_is_tokenised_in_parts_with_the_ids_of_the_whole(tmp_path, monkeypatch, words):
    monkeypatch.setattr(language, "_PIECE", 1000)
    tokenizer, generator, sizes = sentencepiece(), random.Random(0), []
    lines = ["".join(generator.choices(words, k=count)) + "no" for count in (3, 9000, 2, 800)]
    encoded = tokenizer([line + "\n" for line in lines], add_special_tokens=False)["input_ids"]
    expected, ids_of = [token for ids in encoded for token in ids], language._ids

    def measured(tokenizer, texts):
        sizes.append(sum(map(len, texts)))
        return ids_of(tokenizer, texts)

    monkeypatch.setattr(language, "_ids", measured)
    path = written(tmp_path, "a.txt", "\r\n".join(lines).encode("utf-16"))
    blocks = samples(packed_text(path, tokenizer, None, length=2, encoding="utf-16").train)
    ids = [token for block in blocks for token in block["input_ids"].tolist()]
    assert ids == expected[: len(expected) // 2 * 2] and max(sizes) < 3000
