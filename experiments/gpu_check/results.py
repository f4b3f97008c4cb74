"""The rows of the check's table."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

FAILED = "FAILED"
_LONGEST_CELL = 400


class Result(NamedTuple):
    """One row: the part of the check, what it tried or measured, and what came of that."""

    part: str
    item: str
    outcome: str

    @property
    def is_failure(self) -> bool:
        return FAILED in self.outcome

    def row(self) -> str:
        cells = (" ".join(cell.split())[:_LONGEST_CELL].replace("|", "\\|") for cell in self)
        return f"| {' | '.join(cells)} |"


def markdown(results: Iterable[Result]) -> str:
    return "| Part | Item | Result |\n|---|---|---|\n" + "".join(f"{x.row()}\n" for x in results)


def from_table(part: str, printed: str) -> Iterator[Result]:
    """The rows of the Markdown table that a benchmark printed, each figure with its heading."""
    lines = [line for line in printed.splitlines() if line.startswith("| ")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    for item, *cells in rows[1:]:
        filled = [pair for pair in zip(rows[0][1:], cells, strict=False) if pair[1]]
        named = [cell if heading == "Note" else f"{heading}: {cell}" for heading, cell in filled]
        yield Result(part, item, "; ".join(named))
