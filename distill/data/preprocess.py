"""What each model makes of a batch's raw input: its own resolution, normalisation or tokens."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from distill.data.cropping import CentreCrop, Size, as_size, check_methods, resized
from distill.data.model_inputs import image_settings, token_limit, tokenizer_name
from distill.data.samples import scaled
from distill.errors import InputError
from distill.optional import require

# From the batch's input, a tensor or a list of texts, to a tensor or a dict of arguments.
Preprocess = Callable[[Any], Any]
USUAL_TOKEN_LIMIT = 512


@lru_cache(maxsize=64)
def _by_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    """A number for each channel, which is sent to a device only once."""
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1).to(device, non_blocking=True)


class Images:
    """Resizes `[batch, channels, height, width]` to `size`, and standardises each channel.

    Args:
        size: A side, or a height and a width. None keeps the size.
        resize: If given, images are resized to this, and `size` is cut from their centre. One
            number is the shorter side, and two are the height and the width.
        interpolation: The name of one of Pillow's filters.
        rounding: "round" or "floor", for a crop's margin that ends in half a pixel.
        bgr: Reverse the channels, before `mean` and `std` apply.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        *,
        resize: int | Sequence[int] | None = None,
        interpolation: str = "bilinear",
        rounding: str = "round",
        bgr: bool = False,
    ) -> None:
        check_methods(interpolation, rounding)
        self.size = None if size is None else as_size(size)
        self.interpolation, self.bgr = interpolation, bgr
        self.mean, self.std = (
            torch.tensor(x, dtype=torch.float32).view(-1, 1, 1) for x in (mean, std)
        )
        if not self.std.gt(0).all():
            raise InputError(f"An image's std is positive, not {std}.")
        self.crop: CentreCrop | None = None
        if resize is not None:
            if self.size is None:
                raise InputError("resize needs a size, which is cut from the resized image.")
            resize = resize if isinstance(resize, int) else as_size(resize, "resize")
            self.crop = CentreCrop(self.size, resize, interpolation, rounding)

    @classmethod
    def from_model(cls, model: Any, size: int | Size | None = None) -> "Images":
        """The preprocessing of a timm or Hugging Face model, or of torchvision's weights.

        `size` takes the place of the model's own.
        """
        is_torchvision = type(model).__module__.startswith("torchvision.")
        if is_torchvision and isinstance(model, nn.Module):
            model = getattr(model, "pretrained_weights", None)
        settings = image_settings(model, size)
        if settings is None:
            raise InputError(
                "This model does not say what images it expects. For one of torchvision's, pass "
                "its weights, such as ResNet50_Weights.DEFAULT. Or use Images(size, mean, std)."
            )
        return cls(**settings)

    def _statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        mean, std = (
            _by_channel(tuple(x.flatten().tolist()), device) for x in (self.mean, self.std)
        )
        return mean, std

    def __call__(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim != 4:
            raise InputError("size, mean and std are for images, and the data has none.")
        if self.crop is not None:
            images = self.crop(images)
        elif self.size is not None:
            images = resized(images, self.size, self.interpolation)
        # A grey image broadcasts to the three channels of a colour model.
        mean, std = self._statistics(images.device)
        return torch.div((images.flip(1) if self.bgr else images) - mean, std)

    def of_bytes(self, images: Tensor) -> Tensor:
        """What a call gives for `images / 255`. Without resizing, it makes one tensor of floats."""
        channels, height, width = images.shape[1:]
        keeps_size = self.size in (None, (height, width))
        resizes = not (self.crop.only_cuts(height, width) if self.crop else keeps_size)
        if resizes or self.bgr or {len(self.mean), len(self.std)} - {1, channels}:
            return self(scaled(images))
        mean, std = self._statistics(images.device)
        pixels: Tensor = scaled(self.crop(images) if self.crop else images)
        return pixels.sub_(mean).div_(std)


class Tokens:
    """Turns texts into ids with a Hugging Face tokeniser, or the one of that name or folder.

    It pads on the right, and gives a mask. A text is cut after `max_length` tokens: by default
    the tokeniser's limit, or 512 if it has none.
    """

    def __init__(self, tokenizer: Any, max_length: int | None = None) -> None:
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise InputError(f"max_length is a positive number of tokens, not {max_length!r}.")
        if isinstance(tokenizer, str):
            try:
                loader = require("transformers").AutoTokenizer
                tokenizer = loader.from_pretrained(tokenizer, trust_remote_code=False)
            except (OSError, ValueError) as error:
                reason = str(error).partition("\n")[0]
                raise InputError(f"Cannot load the tokeniser '{tokenizer}': {reason}") from error
        self.tokenizer = tokenizer
        max_length = max_length or token_limit(tokenizer) or USUAL_TOKEN_LIMIT
        self.max_length: int = min(max_length, tokenizer.model_max_length)

    @classmethod
    def from_model(cls, model: nn.Module) -> "Tokens":
        """The tokeniser of a Hugging Face model, which cuts texts at that model's limit."""
        name = tokenizer_name(model)
        if name is None:
            raise InputError("This model does not name a tokeniser. Use Tokens(tokenizer).")
        tokenizer = cls(name).tokenizer
        return cls(tokenizer, token_limit(tokenizer, model))

    def __call__(self, texts: Any) -> dict[str, Tensor]:
        if not isinstance(texts, list):
            raise InputError("A tokeniser is for text, and the data has none.")
        sides = [texts] if isinstance(texts[0], str) else list(map(list, zip(*texts, strict=True)))
        encoded = self.tokenizer(*sides, truncation=True, max_length=self.max_length)
        # Padded here, since language models' tokenisers often have no token for it.
        lengths = torch.tensor(list(map(len, encoded["input_ids"])))
        mask = torch.arange(max(int(lengths.max()), 1)) < lengths.unsqueeze(1)

        def padded(rows: list[list[int]], padding: int) -> Tensor:
            flat = torch.tensor([x for row in rows for x in row], dtype=torch.long)
            return torch.full(mask.shape, padding).masked_scatter_(mask, flat)

        ids = padded(encoded["input_ids"], self.tokenizer.pad_token_id or 0)
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if len(sides) > 1 and "token_type_ids" in encoded:
            inputs["token_type_ids"] = padded(encoded["token_type_ids"], 0)
        return inputs


def describe(preprocess: Preprocess | None) -> dict[str, Any] | None:
    """A preprocessing's settings as JSON values, equal for equal preprocessing in any process.

    `source` only says where a tokeniser came from, so leave it out of a comparison.
    """
    if preprocess is None:
        return None
    if isinstance(preprocess, Images):
        mean, std = (
            [float(str(x)) for x in values.flatten().numpy()]
            for values in (preprocess.mean, preprocess.std)
        )
        crop = preprocess.crop
        settings = {
            "kind": "images",
            "size": preprocess.size,
            "resize": crop and crop.resize,
            "interpolation": preprocess.interpolation,
            "rounding": crop.rounding if crop else "round",
            "bgr": preprocess.bgr,
            "mean": mean,
            "std": std,
        }
        return {key: list(x) if isinstance(x, tuple) else x for key, x in settings.items()}
    if isinstance(preprocess, Tokens):
        vocabulary = json.dumps(preprocess.tokenizer.get_vocab(), sort_keys=True)
        return {
            "kind": "tokens",
            "max_length": preprocess.max_length,
            "vocabulary_sha256": hashlib.sha256(vocabulary.encode()).hexdigest(),
            "source": preprocess.tokenizer.name_or_path,
        }
    while isinstance(preprocess, partial):
        preprocess = preprocess.func
    named = preprocess if hasattr(preprocess, "__qualname__") else type(preprocess)
    module = getattr(named, "__module__", "builtins")
    return {"kind": "callable", "name": f"{module}.{named.__qualname__}"}
