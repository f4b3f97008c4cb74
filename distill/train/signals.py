"""Put SIGINT and SIGTERM off until the run can save itself."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

# A terminal and a launcher may both pass on one key press.
_ECHO_SECONDS = 1.0


@dataclass
class ReceivedSignal:
    """The first signal that came, or 0, and when."""

    signal: int = 0
    at: float = 0.0


@contextmanager
def deferred() -> Iterator[ReceivedSignal]:
    """A second Ctrl-C stops at once."""
    received = ReceivedSignal()

    def note(number: int, _: Any) -> None:
        if not received.signal:
            received.signal, received.at = number, monotonic()
        elif number == signal.SIGINT and monotonic() - received.at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for kind in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, kind, signal.signal(kind, note) or signal.SIG_DFL)
        yield received
