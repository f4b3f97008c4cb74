"""Models from torchvision, timm and Hugging Face by name, and what is known of their heads."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import nn

from distill.errors import InputError, nearest
from distill.optional import require

_HEADS = {
    "text_classification": "AutoModelForSequenceClassification",
    "token_classification": "AutoModelForTokenClassification",
    "language_model": "AutoModelForCausalLM",
    "image_classification": "AutoModelForImageClassification",
    "features": "AutoModel",
}
_PEFT_TASKS = {
    "text_classification": "SEQ_CLS",
    "token_classification": "TOKEN_CLS",
    "language_model": "CAUSAL_LM",
}


def _layers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    return {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)}


def _replace_heads(model: nn.Module, old_width: int, width: int) -> None:
    """Gives a torchvision model new last layers, its auxiliary ones too."""
    for name, old in _layers(model).items():
        if len(old.weight) == old_width:
            new: nn.Module = nn.Linear(old.weight.shape[1], width)
            if isinstance(old, nn.Conv2d):
                new = nn.Conv2d(old.in_channels, width, kernel_size=1)
            model.set_submodule(name, new)
    vars(model)["untrained_keys"] = ["the head"]


def torchvision(name: str, pretrained: bool = False, **options: Any) -> nn.Module:
    """A model of torchvision's. A pretrained one with other `num_classes` gets a new head."""
    models = require("torchvision.models")
    weights = models.get_model_weights(name).DEFAULT if pretrained else None
    width = options.pop("num_classes", None) if pretrained else None
    model: nn.Module = models.get_model(name, weights=weights, **options)
    if weights is not None:
        vars(model)["pretrained_weights"] = weights
    if width is not None and width != len(class_names(model) or ()):
        if (old_width := head_width(model)) is None:
            raise InputError(f"The pretrained '{name}' cannot have num_classes={width}.")
        _replace_heads(model, old_width, width)
    return model


def timm(name: str, pretrained: bool = False, **options: Any) -> nn.Module:
    """A model of timm's. A pretrained one with other `num_classes` gets a new head."""
    model: nn.Module = require("timm").create_model(name, pretrained=pretrained, **options)
    config = getattr(model, "pretrained_cfg", {})
    width = config.get("num_classes")
    if pretrained and options.get("num_classes", width) not in (width, 0):
        vars(model)["untrained_keys"] = ["the head"]
    elif pretrained and width == 1000 and "in1k" in (config.get("tag") or ""):
        imagenet = require("timm.data").ImageNetInfo()
        vars(model)["imagenet_classes"] = [
            f"{synset}, {imagenet.label_name_to_description(synset)}"
            for synset in imagenet.label_names()
        ]
    return model


def huggingface(
    name: str,
    head: str = "text_classification",
    pretrained: bool = False,
    lora: Mapping[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    **options: Any,
) -> nn.Module:
    """A Hugging Face model. `options` override its config, such as `num_hidden_layers=4`.

    `classes` names the head's outputs. A pretrained head of another width is replaced.
    With `lora`, the arguments of peft's `LoraConfig`, only low-rank updates and any new head train.
    Remote code runs only with `trust_remote_code=True`.
    """
    if lora is not None:
        peft = require("peft")
        settings = peft.LoraConfig(**{"task_type": _PEFT_TASKS.get(head), **lora})
        base = huggingface(name, head, pretrained, classes=classes, **options)
        if settings.task_type is None and not settings.modules_to_save:
            settings.modules_to_save = sorted({x.rpartition(".")[0] for x in untrained_keys(base)})
        adapted: nn.Module = peft.get_peft_model(base, settings)
        vars(adapted)["untrained_keys"] = untrained_keys(base)
        return adapted
    if head not in _HEADS:
        raise InputError(f"head is one of {', '.join(_HEADS)}, not {head!r}.")
    library = require("transformers")
    loader, trust = getattr(library, _HEADS[head]), options.pop("trust_remote_code", False)
    config, unused = library.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, trust_remote_code=trust, **options
    )
    if unused := unused.keys() & options.keys():
        near = ", ".join(nearest(min(unused), config.to_dict()))
        raise InputError(f"The config of '{name}' has no setting '{min(unused)}'. Nearest: {near}.")
    if classes is not None:
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {label: index for index, label in config.id2label.items()}
    if not pretrained:
        fresh: nn.Module = loader.from_config(config, trust_remote_code=trust)
        return fresh.float()
    model, report = loader.from_pretrained(
        name,
        config=config,
        dtype="float32",
        trust_remote_code=trust,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    resized = sorted(key for key, *_ in report["mismatched_keys"])
    has_classes = head.endswith("classification")
    if lost := [
        x for x in resized if not has_classes or x.startswith(model.base_model_prefix + ".")
    ]:
        raise InputError(
            f"The pretrained weights of '{name}' do not fit these settings, at {lost[0]}. Leave "
            "its sizes as they are, or give pretrained=false."
        )
    vars(model)["untrained_keys"] = sorted({*report["missing_keys"], *resized})
    return cast(nn.Module, model)


def saved_head(name: str) -> str | None:
    """The `head` that a Hugging Face model was saved with, if it is one of ours."""
    config, _ = require("transformers").PretrainedConfig.get_config_dict(name)
    architecture = (config.get("architectures") or [""])[0].replace("LMHeadModel", "ForCausalLM")
    endings = {head: loader.removeprefix("AutoModel") for head, loader in _HEADS.items()}
    return next((head for head, end in endings.items() if end and end in architecture), None)


def untrained_keys(model: nn.Module) -> list[str]:
    """What the weights of a pretrained model did not cover."""
    return list(vars(model).get("untrained_keys", ()))


def head_width(model: nn.Module) -> int | None:
    """How many outputs the head of a classifier from one of the three libraries has."""
    if hasattr(model, "pretrained_cfg"):
        return getattr(model, "num_classes", None) or None
    module = type(model).__module__
    if module.startswith("torchvision."):
        if ".detection." in module or ".optical_flow." in module:
            return None
        return len(list(_layers(model).values())[-1].weight)
    base = getattr(model, "get_base_model", lambda: model)()
    if "Classification" in type(base).__name__:
        return getattr(getattr(base, "config", None), "num_labels", None)
    return None


def class_names(model: nn.Module) -> list[str] | None:
    """The classes of a model's head in order, if its library tells them and the head is trained."""
    if untrained_keys(model):
        return None
    names = vars(model).get("imagenet_classes")
    if weights := vars(model).get("pretrained_weights"):
        names = weights.meta.get("categories")
    if timm_config := getattr(model, "pretrained_cfg", None):
        names = timm_config.get("label_names") or names
        if len(names or ()) != getattr(model, "num_classes", None):
            return None
    names = getattr(getattr(model, "config", None), "id2label", names)
    if isinstance(names, Mapping):
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index, f"LABEL_{index}") for index in range(len(by_index))]
    if not names or all(name == f"LABEL_{index}" for index, name in enumerate(names)):
        return None
    return list(map(str, names))
