"""What a run prints while it works."""

import sys
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm


@dataclass(frozen=True)
class Console:
    """The terminal. Only the first rank writes to it."""

    leads: bool
    shows_progress: bool

    def note(self, text: str) -> None:
        """Something that the user should know, even with `progress` off."""
        if self.leads:
            tqdm.write(text, sys.stderr)

    def say(self, text: str) -> None:
        if self.shows_progress:
            self.note(text)

    def bar(self, name: str, done: int, total: int) -> Any:
        is_shown = self.leads and self.shows_progress
        return tqdm(desc=f"{name:<8}", initial=done, total=total, disable=not is_shown, unit="step")
