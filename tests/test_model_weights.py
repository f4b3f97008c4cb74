"""Ready-made and loaded models give the intended outputs, or say why they cannot."""

import pytest
import torch
from torch import nn

from distill import DistillError
from distill.models import BiLSTM, load_weights, named
from distill.models.weights import save_weights
from tests.by_hand import close


def test_untied_weights_do_not_load_into_a_model_that_ties_them(tmp_path):
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    before = tied[0].weight.clone()
    save_weights(untied, tmp_path / "untied")
    with pytest.raises(DistillError, match=r"ties \d.weight to \d.weight"):
        load_weights(tied, tmp_path / "untied")
    close(tied[0].weight, before)
    save_weights(tied, tmp_path / "tied")
    load_weights(tied, tmp_path / "tied")


def test_lora_does_not_hide_a_head_that_the_pretrained_weights_lack(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=8, intermediate_size=4, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    model = named.huggingface(str(tmp_path), pretrained=True, lora={"r": 1})
    assert named.untrained_keys(model) == ["classifier.bias", "classifier.weight"]


def test_a_bilstm_ignores_padding_on_either_side():
    model = BiLSTM(9, 4, 4).eval()
    ids = torch.tensor([[3, 4, 5, 0, 0], [0, 0, 3, 4, 5], [0, 3, 0, 4, 5]])
    mask = (ids != 0).long()
    close(model(ids, mask), model(ids[:1, :3], mask[:1, :3]).expand(3, -1))


def test_a_pretrained_torchvision_model_keeps_all_but_its_head(monkeypatch):
    models = pytest.importorskip("torchvision.models")
    state = models.squeezenet1_1().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    assert named.class_names(named.torchvision("squeezenet1_1", pretrained=True))[0] == "tench"
    model = named.torchvision("squeezenet1_1", pretrained=True, num_classes=3)
    assert model(torch.rand(1, 3, 32, 32)).shape == (1, 3) and named.class_names(model) is None
    close(model.features[0].weight, state["features.0.weight"])


def test_only_the_head_of_a_hugging_face_model_may_lose_its_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=8, intermediate_size=4, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    assert named.class_names(named.huggingface(str(tmp_path), pretrained=True)) is None
    model = named.huggingface(str(tmp_path), pretrained=True, classes=["a", "b", "c"])
    assert named.untrained_keys(model) == ["classifier.bias", "classifier.weight"]
    with pytest.raises(DistillError, match="do not fit these settings"):
        named.huggingface(str(tmp_path), pretrained=True, intermediate_size=8)
