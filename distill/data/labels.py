"""Labels as people write them, and the numbers of their classes."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from distill.batch import IGNORED
from distill.errors import DataError, InputError

MOST_CLASSES = 100_000
# As `classes`: the numbering of release 0.1.0, which its runs keep.
AS_TEXT = "as_text"
# The most steps of a rating scale that goes below zero, such as -10 to 10.
_LONGEST_SCALE = 21
# How R, pandas, Python, spreadsheets and databases write a missing value, as `plain` gives it.
_NO_LABEL = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n", str(IGNORED)])
_SPREADSHEET_ERROR = re.compile(r"#[^\sa-z]+[!?]|Err:\d+|#{3,}")
_NUMBER = re.compile(r"[-+]?(\d{1,30}|\d{0,30}[.,]\d{1,30}|\d{1,30}[.,])([eE][-+]\d\d?)?")


def plain(text: object) -> str:
    """The text without the case, spaces, full stop and forms of letters that people overlook."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).split()).casefold().removesuffix(".")


def listed(names: Sequence[object]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(str, names[:8])) + (", ..." if len(names) > 8 else "")


def _as_argument(classes: Sequence[int | str]) -> str:
    """`classes=[...]`, in a spelling that both Python and a shell take."""
    typed = json.dumps(list(classes), ensure_ascii=False, separators=(",", ":"))
    return f"classes={typed if len(typed) < 400 else '[...]'}"


def _number(label: str) -> Decimal | None:
    text = label.strip().replace("\N{MINUS SIGN}", "-")
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _label_key(label: str) -> str:
    """What the spellings of one label have in common: `Pos.` and `pos`; `+1`, `1.0` and `1`."""
    number = _number(label)
    if number is None:
        return plain(label)
    return str(int(number) if number == int(number) else float(number))


def _is_whole(key: str) -> bool:
    return re.fullmatch(r"-?\d{1,130}", key) is not None


def is_scale(numbers: Collection[int]) -> bool:
    """Whether these different labels could be ratings round zero, such as -1 and 1, or -2 to 2."""
    low, high = min(numbers, default=0), max(numbers, default=0)
    is_regular = low == -high or len(numbers) == high - low + 1
    return low < 0 and is_regular and 1 < len(numbers) <= _LONGEST_SCALE


def signed_classes(places: Mapping[int, str]) -> list[int] | None:
    """The classes in order, if negative labels are classes; None if they mark a lack of one.

    `places` has the first place of each label in the training data, other than -100.
    """
    numbers = sorted(places)
    if not numbers or numbers[0] >= 0 or numbers == [-1] or (numbers[0] == -1 and numbers[-1] > 1):
        return None
    if is_scale(numbers) and (numbers[0] < -1 or 0 not in places):
        return numbers
    unmarked = "give classes=[0,1]" if numbers[0] == -1 else "write -100"
    raise DataError(
        f"{places[numbers[0]]} has the label {numbers[0]}, which may be a class or mean no label. "
        f"For a class, give {_as_argument(numbers)}. For no label, {unmarked}. "
        "For amounts, give task=regression."
    )


def unlabelled_notes(source: object, targets: NDArray[np.int64]) -> list[str]:
    """A line on how many of a file's samples have no label, if any."""
    count = np.count_nonzero(targets == IGNORED)
    return [f"{source}: {count:,} of {len(targets):,} samples have no label."] if count else []


def _in_text_order(labels: Iterable[str]) -> list[str]:
    """Every label as a class, sorted as text; unless all are numbers that stand for themselves."""
    names: dict[str, str] = {}
    for label in filter(None, labels):
        number = re.fullmatch(r"(\d{1,30})([.,]0*)?", label)
        name = str(int(number[1])) if number else label
        names.setdefault(plain(name), name)
    if names and all(map(str.isdecimal, names)) and max(map(int, names)) < MOST_CLASSES:
        return list(map(str, range(max(map(int, names)) + 1)))
    return [names[key] for key in sorted(names)]


class InferredClasses(list[str]):
    """Class names in an order that came from the data and not from the user, and so may change."""

    # Whether `AS_TEXT` would number the same labels in another way.
    differs_as_text = False


class Classes:
    """Numbers the classes: in the order of `names`, or else from the training data's labels.

    `note` each label, `close` after the training data, and then ask for a label's `index`. Whole
    numbers stand for themselves, negative ones keep their order, and names are sorted whatever
    their case. With `as_folders`, every label is a name, and they are sorted exactly, as
    torchvision does for the teachers that it trains.
    """

    def __init__(self, names: Sequence[object] | None = None, as_folders: bool = False) -> None:
        self._as_folders = as_folders
        self._key = plain if as_folders else _label_key
        self._as_text = isinstance(names, str) and names == AS_TEXT and not as_folders
        # The first place of each spelling of a label, until the classes are settled.
        self._places: dict[str, str] = {}
        self._by_name: dict[str, int] = {}
        self._by_key: dict[str, int] = {}
        self.names: list[str] = []
        if self._as_text:
            return
        if isinstance(names, str | int):
            raise InputError(f"classes is a list of their names, not {names!r}.")
        if names is not None:
            self._settle(list(map(str, names)))

    def _settle(self, names: list[str]) -> None:
        """Fixes the classes. Any spelling finds one, unless two differ only so: `a` and `A`."""
        self.names, self._by_name = names, {name: index for index, name in enumerate(names)}
        if len(self._by_name) < len(names):
            raise DataError(f"classes has '{Counter(names).most_common(1)[0][0]}' twice.")
        keys = list(map(self._key, names))
        counts = Counter(keys)
        self._by_key = {key: index for index, key in enumerate(keys) if counts[key] == 1}

    def _find(self, label: str) -> int | None:
        key = self._key(label)
        index = self._by_name.get(label, self._by_key.get(key))
        if index is None and not self._as_folders and (key in _NO_LABEL or key == "-1"):
            return IGNORED
        return index

    def note(self, label: str, where: str) -> None:
        """Takes in a label, or checks it if the classes are settled."""
        if self.names and self._find(label) is not None:
            return
        if not self._as_folders and _SPREADSHEET_ERROR.fullmatch(label):
            raise DataError(
                f"{where} has the spreadsheet error {label} for a label. Correct it, or write NA "
                "for no label."
            )
        if self.names:
            raise DataError(
                f"{where} has the class '{label}', which is not one of: {listed(self.names)}."
            )
        if not self._as_folders and _number(label) is not None and not _is_whole(self._key(label)):
            raise DataError(
                f"{where}: the label {label!r} is no class. For numbers, give task=regression."
            )
        self._places.setdefault(label, where)
        if len(self._places) > MOST_CLASSES:
            raise DataError(f"By {where} there are over {MOST_CLASSES:,} different labels.")

    def _inferred(self) -> list[str]:
        # The first spelling and place of each label.
        firsts: dict[str, tuple[str, str]] = {}
        for label, where in self._places.items():
            firsts.setdefault(self._key(label), (label, where))
        labels = {key: first for key, first in firsts.items() if key not in _NO_LABEL}
        numbers = {int(key): where for key, (_, where) in labels.items() if _is_whole(key)}
        if len(numbers) == len(labels):
            if is_scale(numbers) and any(label.startswith("+") for label, _ in labels.values()):
                return list(map(str, sorted(numbers)))
            unsigned = sorted(number for number in numbers if number >= 0)
            if (signed := signed_classes(numbers)) is not None:
                return list(map(str, signed))
            are_indices = unsigned and unsigned[-1] < MOST_CLASSES
            return list(map(str, range(unsigned[-1] + 1) if are_indices else unsigned))
        words = [first for key, first in labels.items() if not _is_whole(key)]
        if len(words) <= len(numbers):
            raise DataError(
                f"{words[0][1]} has the label '{words[0][0]}' among numbers. Write NA for no "
                "label, or give all the classes in order as classes=[...]."
            )
        names = [key if _is_whole(key) else labels[key][0] for key in sorted(labels) if key != "-1"]
        if "none" in firsts:  # as common a class as it is a missing value
            spelling, where = firsts["none"]
            raise DataError(
                f"{where} has the label '{spelling}', which may be a class or mean no label. "
                f"For a class, give {_as_argument(sorted([*names, spelling], key=plain))}. "
                f"For no label, give {_as_argument(names)}."
            )
        return names

    def close(self) -> None:
        """Settles the classes once the training data is read. Later files may only use those."""
        if self.names:
            return
        if self._as_folders:
            self._settle(InferredClasses(sorted(self._places)))
        elif self._as_text:
            self._settle(_in_text_order(self._places))
            for label, where in self._places.items():
                self.note(label, where)  # beside `1` and `+1`, a `1.0` could be either
        else:
            names, as_text = InferredClasses(self._inferred()), _in_text_order(self._places)
            names.differs_as_text = list(map(self._key, names)) != list(map(self._key, as_text))
            self._settle(names)

    def index(self, label: str) -> int:
        """The number of a label's class, or `IGNORED` if it means no label."""
        index = self._find(label)
        assert index is not None, "every label is noted before it is used"
        return index
