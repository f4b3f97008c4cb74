"""Language models from the shell: packed text, chats, the student's own samples and LoRA."""

import json

import pytest
import torch
from safetensors.torch import load_file

from distill.callbacks.on_policy import sampled
from distill.data import chat, packed_text
from distill.errors import DataError
from tests.cli.test_main import metrics

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.filterwarnings("ignore:The teacher's accuracy")
WORDS = "<end> <unk> <user> <assistant> <system> a b c d e f g".split()
TEMPLATE = (
    "{% for x in messages %}<{{ x.role }}> {{ x.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def tokenizer(words=WORDS, template=TEMPLATE):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )


def model(layers=1):
    sizes = {"vocab_size": 12, "n_embd": 8, "n_head": 2, "n_positions": 32, "n_layer": layers}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def words(ids):
    return " ".join(WORDS[index] if index >= 0 else "_" for index in ids.tolist())


def said(*turns):
    roles = ("user", "assistant") * len(turns)
    return {"messages": [{"role": x, "content": y} for x, y in zip(roles, turns, strict=False)]}


def test_text_is_packed_without_gaps(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffa b c\r\n\r\nd\r\ne f g a b c d\r\n".encode())
    data = packed_text(tmp_path / "text", tokenizer(), None, length=3).train
    assert [words(data[i]["input_ids"]) for i in range(len(data))] == ["a b c", "d e f", "g a b"]
    with pytest.raises(DataError, match="11 tokens, fewer than length=99"):
        packed_text(tmp_path / "text", tokenizer(), length=99)


def test_only_the_assistants_tokens_have_labels(tmp_path):
    (tmp_path / "x.jsonl").write_text(json.dumps(said("a b", "c", "d", "e f")))
    sample = chat(tmp_path / "x.jsonl", tokenizer(), None).train[0]
    whole = tokenizer().apply_chat_template(
        said("a b", "c", "d", "e f")["messages"], tokenize=False
    )
    assert words(sample["input_ids"]) == whole.strip()
    assert words(sample["labels"]) == "_ _ _ _ _ c <end> _ _ _ _ e f <end>"
    (tmp_path / "x.csv").write_text("Pairs\nPrompt;Completion\n\na b;c d\n")
    sample = chat(tmp_path / "x.csv", tokenizer(template=None), None).train[0]
    assert (words(sample["input_ids"]), words(sample["labels"])) == (
        "a b c d <end>",
        "_ _ c d <end>",
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "needs `messages`"),
        (said("a"), "no answer"),
        (said("a " * 50, "b"), "no answer within"),
        (said("a", 3), "as text"),
        (said("a", " "), "is empty"),
    ],
)
def test_a_bad_chat_is_named_by_its_row(tmp_path, row, message):
    (tmp_path / "x.jsonl").write_text(json.dumps(said("a", "b")) + "\n\n" + json.dumps(row))
    with pytest.raises(DataError, match=f"x.jsonl, row 3.*{message}"):
        chat(tmp_path / "x.jsonl", tokenizer(), length=20)


def test_samples_follow_each_prompt_and_are_the_students_own():
    student = model().eval()
    with torch.no_grad():
        student.transformer.ln_f.weight *= 1e5  # so that sampling is choosing the likeliest
    ids = torch.randint(5, 12, (3, 9))
    mask = torch.arange(9) < torch.tensor([[9], [6], [8]])
    labels = ids.masked_fill(~mask | (torch.arange(9) < torch.tensor([[2], [4], [0]])), -100)
    batch = sampled(student, {"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    for row, (start, end) in enumerate([(2, 9), (4, 6), (2, 8)]):
        greedy = ids[row, :start]
        while len(greedy) < end and greedy[-1]:
            greedy = torch.cat([greedy, student(greedy[None]).logits[0, -1:].argmax(1)])
        assert torch.equal(batch["input_ids"][row][batch["attention_mask"][row] > 0], greedy)
        assert torch.equal(batch["labels"][row][batch["labels"][row] >= 0], greedy[start:])


@pytest.mark.parametrize("lora", [False, True])
def test_sampling_ignores_the_models_own_penalties_and_leaves_them_in_place(lora):
    student, ids = model().eval(), torch.randint(5, 12, (4, 12))
    settings = student.generation_config
    if lora:
        peft = pytest.importorskip("peft")
        options = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        student = peft.get_peft_model(student, options)

    def draw():
        torch.manual_seed(0)
        return sampled(student, {"input_ids": ids, "labels": ids})["input_ids"]

    plain = draw()
    settings.update(do_sample=True, min_p=0.99, repetition_penalty=9.0, suppress_tokens=[5, 6, 7])
    assert torch.equal(draw(), plain) and student.generation_config is settings


@pytest.fixture
def shared(tmp_path):
    for name, vocabulary in (("teacher", WORDS), ("foreign", WORDS[:5] + WORDS[:4:-1])):
        model(2).save_pretrained(tmp_path / name)
        tokenizer(vocabulary).save_pretrained(tmp_path / name)
    (tmp_path / "text.txt").write_text("a b c d e f g\n" * 40)
    (tmp_path / "chats.jsonl").write_text(
        "\n".join(json.dumps(said("a " * n, "b c d")) for n in [1, 2, 3] * 8)
    )
    teacher = "teacher=huggingface teacher.name=teacher teacher.head=language_model"
    trainer = "trainer.batch_size=8 trainer.epochs=2 trainer.progress=false"
    return f"{teacher} {trainer} baseline=false".split()


def test_packed_text_to_a_pruned_student_that_reloads(distill, shared, tmp_path):
    distill(
        *shared,
        "student=pruned",
        "student.layers=0.5",
        "data=packed_text",
        "data.train=text.txt",
        "data.length=8",
        "output_dir=run",
    )
    assert metrics(tmp_path / "run")["student"]["perplexity"] < 13
    assert "labels:next" in (tmp_path / "run/losses.yaml").read_text()
    distill("command=export", "resume=run", "export.format=huggingface")
    assert (
        transformers.AutoModelForCausalLM.from_pretrained("run/export/student").config.n_layer == 1
    )


def test_on_policy_chats_train_only_loras_weights(distill, shared, tmp_path):
    pytest.importorskip("peft")
    student = "student=huggingface student.name=teacher student.head=language_model".split()
    data = "data=chat", "data.train=chats.jsonl", "trainer.on_policy=0.5", "trainer.accumulate=2"
    distill(*shared, *student, "student.lora={r:2,fan_in_fan_out:true}", *data, "output_dir=run")
    distill("command=export", "resume=run", "export.format=huggingface")
    before, after = (
        load_file("teacher/model.safetensors"),
        load_file("run/export/student/model.safetensors"),
    )
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {f"transformer.h.{layer}.attn.c_attn.weight" for layer in (0, 1)}


def test_tokenisers_that_disagree_are_refused(distill, shared):
    student = "student=huggingface student.name=foreign student.head=language_model".split()
    with pytest.raises(SystemExit, match="student's tokeniser, 'foreign', is not the data's"):
        distill(*shared, *student, "data=packed_text", "data.train=text.txt", "data.length=8")
    with pytest.raises(SystemExit, match="on_policy needs data for a language model"):
        distill("trainer.on_policy=1")
