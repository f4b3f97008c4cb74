"""What each model makes of a batch's raw input: its own resolution, normalisation or tokens."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distill.errors import InputError
from distill.optional import require

# From the batch's input, a tensor or a list of texts, to a tensor or a dict of arguments.
Preprocess = Callable[[Any], Any]


class Images:
    """Resize `[batch, channels, height, width]` to `size`, and standardise each channel."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
    ) -> None:
        self.size = (size, size) if isinstance(size, int) else None if size is None else tuple(size)
        self.mean, self.std = (
            torch.tensor(x, dtype=torch.float32).view(-1, 1, 1) for x in (mean, std)
        )
        if (self.size and (len(self.size) != 2 or min(self.size) < 1)) or not self.std.gt(0).all():
            raise InputError(f"An image's size and std are positive, not {size} and {std}.")

    def __call__(self, images: Any) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim != 4:
            raise InputError("size, mean and std are for images, and the data has none.")
        if self.size is not None and images.shape[2:] != self.size:
            images = functional.interpolate(images, self.size, mode="bilinear", antialias=True)
        # A grey image broadcasts to the three channels of a colour model.
        return torch.div(images - self.mean, self.std)


class Tokens:
    """A Hugging Face tokeniser, or its name or folder. Pads on the right, with a mask."""

    def __init__(self, tokenizer: Any, max_length: int = 512) -> None:
        if isinstance(tokenizer, str):
            try:
                loader = require("transformers").AutoTokenizer
                tokenizer = loader.from_pretrained(tokenizer, trust_remote_code=False)
            except (OSError, ValueError) as error:
                reason = str(error).partition("\n")[0]
                raise InputError(f"Cannot load the tokeniser '{tokenizer}': {reason}") from error
        self.tokenizer, self.max_length = tokenizer, min(max_length, tokenizer.model_max_length)

    def __call__(self, texts: Any) -> dict[str, Tensor]:
        if not isinstance(texts, list):
            raise InputError("A tokeniser is for text, and the data has none.")
        sides = [texts] if isinstance(texts[0], str) else list(map(list, zip(*texts, strict=True)))
        encoded = self.tokenizer(*sides, truncation=True, max_length=self.max_length)
        # Padded here, since language models' tokenisers often have no token for it.
        lengths = torch.tensor(list(map(len, encoded["input_ids"])))
        mask = torch.arange(max(int(lengths.max()), 1)) < lengths.unsqueeze(1)
        found = {"attention_mask": mask.long()}
        keys = ["input_ids"] + ["token_type_ids"] * (len(sides) > 1 and "token_type_ids" in encoded)
        for key in keys:
            padding = (key == "input_ids" and self.tokenizer.pad_token_id) or 0
            flat = torch.tensor([x for row in encoded[key] for x in row], dtype=torch.long)
            found[key] = torch.full(mask.shape, padding).masked_scatter_(mask, flat)
        return {"input_ids": found.pop("input_ids"), **found}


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
        size = preprocess.size and list(preprocess.size)
        return {"kind": "images", "size": size, "mean": mean, "std": std}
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
    return {"kind": "callable", "name": f"{getattr(named, '__module__', '')}.{named.__qualname__}"}
