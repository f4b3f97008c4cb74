"""Models from torchvision, timm and Hugging Face by name, and the input that each expects."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from distill.errors import InputError
from distill.optional import require

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_HEADS = {
    "text_classification": "AutoModelForSequenceClassification",
    "token_classification": "AutoModelForTokenClassification",
    "language_model": "AutoModelForCausalLM",
    "image_classification": "AutoModelForImageClassification",
    "features": "AutoModel",
}
_TASKS = {
    "text_classification": "SEQ_CLS",
    "token_classification": "TOKEN_CLS",
    "language_model": "CAUSAL_LM",
}


def torchvision(name: str, pretrained: bool = False, **options: Any) -> nn.Module:
    models = require("torchvision.models")
    model: nn.Module = models.get_model(name, weights="DEFAULT" if pretrained else None, **options)
    if pretrained:
        weights = models.get_model_weights(name).DEFAULT
        vars(model)["pretrained_transforms"] = [weights.transforms()]
        vars(model)["pretrained_classes"] = weights.meta.get("categories")
    return model


def timm(name: str, pretrained: bool = False, **options: Any) -> nn.Module:
    model: nn.Module = require("timm").create_model(name, pretrained=pretrained, **options)
    classes = getattr(model, "pretrained_cfg", {}).get("num_classes")
    if pretrained and options.get("num_classes", classes) not in (classes, 0):
        vars(model)["untrained_keys"] = ["the head"]
    return model


def huggingface(
    name: str,
    head: str = "text_classification",
    pretrained: bool = False,
    lora: Mapping[str, Any] | None = None,
    **options: Any,
) -> nn.Module:
    """`options` override its config, such as `num_hidden_layers=4`. No remote code is run.

    With `lora`, the arguments of peft's `LoraConfig`, only low-rank updates and any new head train.
    """
    if lora is not None:
        peft = require("peft")
        settings = peft.LoraConfig(**{"task_type": _TASKS.get(head), **lora})
        base = huggingface(name, head, pretrained, **options)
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
        raise InputError(f"The config of '{name}' has no setting '{min(unused)}'.")
    if not pretrained:
        fresh: nn.Module = loader.from_config(config, trust_remote_code=trust)
        return fresh.float()
    loaded: tuple[nn.Module, Any] = loader.from_pretrained(
        name, config=config, dtype="float32", trust_remote_code=trust, output_loading_info=True
    )
    model, report = loaded
    vars(model)["untrained_keys"] = sorted(report["missing_keys"])
    return model


def untrained_keys(model: nn.Module) -> list[str]:
    """What the weights of a pretrained model did not cover."""
    return list(vars(model).get("untrained_keys", ()))


def class_names(model: nn.Module) -> list[str] | None:
    """The classes of a model's head in order, if its library tells them and the head is trained."""
    if untrained_keys(model):
        return None
    names = vars(model).get("pretrained_classes")
    if timm_config := getattr(model, "pretrained_cfg", None):
        names = timm_config.get("label_names", names)
        if len(names or ()) != getattr(model, "num_classes", None):
            return None
    names = getattr(getattr(model, "config", None), "id2label", names)
    if isinstance(names, Mapping):
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index, f"LABEL_{index}") for index in range(len(by_index))]
    if not names or all(name == f"LABEL_{index}" for index, name in enumerate(names)):
        return None
    return list(map(str, names))


def expected_input(model: nn.Module) -> dict[str, Any] | None:
    """The arguments of its `Images` or `Tokens`, if its library tells them."""
    if config := getattr(model, "pretrained_cfg", None):
        fixed = getattr(getattr(model, "patch_embed", None), "img_size", None)
        channels = next((x.in_channels for x in model.modules() if isinstance(x, nn.Conv2d)), 3)
        statistics = {key: config[key] for key in ("mean", "std") if len(config[key]) == channels}
        return {"size": fixed or config["input_size"][1:], **statistics}
    if type(model).__module__.startswith("torchvision."):
        own = vars(model).get("pretrained_transforms", [None])[0]
        found = {key: getattr(own, key, value) for key, value in _IMAGENET.items()}
        return {"size": getattr(own, "crop_size", [getattr(model, "image_size", None)])[0], **found}
    name = getattr(model, "name_or_path", None)
    if name and getattr(model, "main_input_name", None) == "pixel_values":
        own = require("transformers").AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False
        )
        size = getattr(model.config, "image_size", None)
        return {"size": size, "mean": own.image_mean, "std": own.image_std}
    return {"tokenizer": name} if name else None
