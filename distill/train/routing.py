"""From a batch to each model's arguments, and from its output to the tensor that is scored."""

from torch import nn

from distill.arguments import Arguments
from distill.batch import INDEX, INPUT, LABELS, TEACHER, Batch
from distill.errors import InputError
from distill.routing import Signature

_MASKS = ("mask", "attention_mask")


class Route:
    """A batch's entries go to the arguments of their names; the rest fill required ones."""

    def __init__(self, model: nn.Module, batch: Batch, role: str) -> None:
        declared = Signature.of(model)
        prefix = TEACHER if role == "teacher" and any(x.startswith(TEACHER) for x in batch) else ""
        keys = {
            key.removeprefix(prefix): key
            for key in batch
            if key.startswith(TEACHER) == bool(prefix) and key not in (INDEX, LABELS)
        }
        first = keys.pop(INPUT, None)
        # The first argument, which goes by position, and the keywords.
        self.first = first, declared.positional[0] if declared.positional else None
        names = [name for name in declared.names if not first or name != self.first[1]]
        self.keywords = {name: keys.pop(name) for name in names if name in keys}
        for name, other in (_MASKS, _MASKS[::-1]):
            if name in names and other in keys:
                self.keywords.setdefault(name, keys.pop(other))
        missing = [
            name for name in names if name in declared.required and name not in self.keywords
        ]
        spare = [*keys.values(), *[LABELS] * (LABELS in batch)]
        if LABELS in missing and LABELS in batch:
            self.keywords[missing.pop(missing.index(LABELS))] = spare.pop()
        if len(missing) > len(spare):
            raise InputError(
                f"The {role}'s forward needs {missing}, but a batch has only {list(batch)}."
            )
        self.keywords |= dict(zip(missing, spare, strict=False))
        if declared.more_keywords and not first:
            self.keywords |= {
                x: key for x, key in keys.items() if key not in self.keywords.values()
            }

    def __call__(self, batch: Batch) -> Arguments:
        args = () if self.first[0] is None else (batch[self.first[0]],)
        return args, {name: batch[key] for name, key in self.keywords.items()}

    def by_name(self) -> dict[str, str]:
        """Argument -> the batch's entry, for all the arguments that have names."""
        key, name = self.first
        return ({name: key} if key and name else {}) | self.keywords
