"""Labels as people write them, and the numbers of their classes."""

import unicodedata
from collections.abc import Sequence

from distill.errors import DataError

MOST_CLASSES = 100_000


def plain(text: object) -> str:
    """Without the case, spaces, full stop and forms of letters that a person would not notice."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).split()).casefold().removesuffix(".")


class Classes:
    """The names that the training data has, in sorted order, unless they are given."""

    def __init__(self, names: Sequence[str] | None = None, as_folders: bool = False) -> None:
        """In a table, whole numbers are their own indices, and case does not affect the order.

        Folders are sorted by their exact names, as torchvision does for the teachers it trains.
        """
        self._seen = {plain(name): str(name) for name in names or ()}
        self._as_folders = as_folders
        self._indices: dict[str, int] | None = None
        self.names: list[str] = []
        if names is not None:
            self._settle(list(self._seen))

    def _settle(self, keys: list[str]) -> None:
        self._indices = {key: index for index, key in enumerate(keys)}
        self.names = [self._seen.get(key, key) for key in keys]

    def note(self, name: str, where: str) -> None:
        key = plain(name)
        if self._indices is None:
            self._seen.setdefault(key, name)
            if len(self._seen) > MOST_CLASSES:
                raise DataError(f"By {where} there are over {MOST_CLASSES:,} different labels.")
        elif key not in self._indices:
            shown = ", ".join(self.names[:8]) + ", ..." * (len(self.names) > 8)
            raise DataError(f"{where} has the class '{name}', which is not one of: {shown}.")

    def close(self) -> None:
        """The training data has been read. Later files may only use its classes."""
        if self._indices is None and self._seen:
            numbers = [int(key) for key in self._seen if key.isdecimal()]
            if self._as_folders:
                self._settle(sorted(self._seen, key=self._seen.__getitem__))
            elif len(numbers) == len(self._seen) and max(numbers) < MOST_CLASSES:
                self._settle([str(index) for index in range(max(numbers) + 1)])
            else:
                self._settle(sorted(self._seen))

    def index(self, name: str) -> int:
        assert self._indices is not None
        return self._indices[plain(name)]
