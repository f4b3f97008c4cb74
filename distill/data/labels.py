"""Labels as people write them, and the numbers of their classes."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from distill.errors import DataError

MOST_CLASSES = 100_000


def plain(text: object) -> str:
    """Without the case, spaces, full stop and forms of letters that a person would not notice."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).split()).casefold().removesuffix(".")


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")


class InferredClasses(list[str]):
    """Class names in an order that came from the data and not from the user, and so may change."""


class Classes:
    """The names that the training data has, in sorted order, unless they are given."""

    def __init__(self, names: Sequence[str] | None = None, as_folders: bool = False) -> None:
        """In a table, whole numbers are their own indices, and case does not affect the order.

        Folders are sorted by their exact names, as torchvision does for the teachers it trains.
        """
        self._seen: dict[str, str] = {}
        self._as_folders = as_folders
        self._indices: dict[str, int] | None = None
        self._plain_indices: dict[str, int] = {}
        self.names: list[str] = []
        if names is not None:
            self._settle(list(map(str, names)))

    def _settle(self, names: list[str]) -> None:
        """A name may be spelled in any way, unless two classes differ only in that: `a` and `A`."""
        self.names, self._indices = names, {name: index for index, name in enumerate(names)}
        if len(self._indices) < len(names):
            raise DataError(f"classes has '{Counter(names).most_common(1)[0][0]}' twice.")
        spellings = Counter(map(plain, names))
        self._plain_indices = {plain(x): i for i, x in enumerate(names) if spellings[plain(x)] == 1}

    def _find(self, name: str) -> int | None:
        assert self._indices is not None
        return (
            self._indices[name] if name in self._indices else self._plain_indices.get(plain(name))
        )

    def note(self, name: str, where: str) -> None:
        if self._indices is None:
            self._seen.setdefault(name if self._as_folders else plain(name), name)
            if len(self._seen) > MOST_CLASSES:
                raise DataError(f"By {where} there are over {MOST_CLASSES:,} different labels.")
        elif self._find(name) is None:
            shown = ", ".join(self.names[:8]) + ", ..." * (len(self.names) > 8)
            raise DataError(f"{where} has the class '{name}', which is not one of: {shown}.")

    def close(self) -> None:
        """The training data has been read. Later files may only use its classes."""
        if self._indices is None and self._seen:
            numbers = [int(key) for key in self._seen if key.isdecimal()]
            if self._as_folders:
                self._settle(sorted(self._seen))
            elif len(numbers) == len(self._seen) and max(numbers) < MOST_CLASSES:
                self._settle([str(index) for index in range(max(numbers) + 1)])
            else:
                self._settle([self._seen[key] for key in sorted(self._seen)])
            self.names = InferredClasses(self.names)

    def index(self, name: str) -> int:
        index = self._find(name)
        assert index is not None, "every name is noted before it is used"
        return index
