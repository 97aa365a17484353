"""A signal only raises a flag; the work acts on it between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def noting(*signals: signal.Signals) -> Iterator[set[int]]:
    """Yield the set of those of `signals` that have arrived. A second Ctrl-C acts at once."""
    arrived: set[int] = set()

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in arrived:
            raise KeyboardInterrupt
        arrived.add(number)

    # Only the main thread can have handlers.
    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in signals if on_main}
    try:
        yield arrived
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
