"""Whether a run keeps its teacher's values, and where."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distill.graph import Speedups
from distill.merged import Merged
from distill.train.loop import Setup
from distill.train.settings import AUTO, NONE

_FILE = "teacher_store.sqlite"


@contextmanager
def storing(merged: Merged, setup: Setup, folder: Path, steps: int) -> Iterator[None]:
    """A file in the run's folder stays until the training is over, for a resumed run to use."""
    settings, own = setup.settings, folder / _FILE
    repeats = steps > setup.epoch * (settings.views or 1) and not settings.on_policy
    is_useful = Speedups.of(settings.optimize, False).store and repeats
    if settings.store == NONE or (
        settings.store == AUTO and not (is_useful and setup.batches.repeat())
    ):
        yield
        return
    merged.store_teachers(
        own if settings.store == AUTO else settings.store,
        gigabytes=settings.store_gigabytes,
        top_k=settings.store_top_k,
        int8=settings.store_int8,
        always=settings.store != AUTO or settings.store_int8 or settings.store_top_k is not None,
    )
    try:
        yield
    finally:
        for store in merged.stores.values():
            store.close()
    setup.ranks.gathered(None)  # every rank is done with it
    setup.ranks.by_the_leader(lambda: own.unlink(missing_ok=True))
