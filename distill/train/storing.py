"""Whether a run keeps its teacher's values, and where."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distill.callbacks import OnPolicy
from distill.graph import Speedups
from distill.merged import Merged
from distill.train.settings import AUTO, NONE
from distill.train.spec import RunSpec

_FILE = "teacher_store.sqlite"


@contextmanager
def storing(merged: Merged, spec: RunSpec, folder: Path) -> Iterator[None]:
    """Keep the teachers' values while inside, if that pays.

    The run's own file stays until the training is over, for a resumed run to use.
    """
    settings, path = spec.settings, folder / _FILE
    is_on_policy = any(isinstance(callback, OnPolicy) for callback in spec.callbacks)
    repeats = spec.total_steps > spec.epoch_steps * (settings.views or 1) and not is_on_policy
    is_useful = Speedups.of(settings.optimize, False).store and repeats
    if settings.store == NONE or (
        settings.store == AUTO and not (is_useful and spec.batches.repeat())
    ):
        yield
        return
    merged.store_teachers(
        path if settings.store == AUTO else settings.store,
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
    if settings.store == AUTO:
        spec.ranks.gathered(None)  # every rank is done with it
        spec.ranks.by_the_leader(lambda: path.unlink(missing_ok=True))
