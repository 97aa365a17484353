"""What commands print: messages, and progress as a bar on a terminal or plain lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from hpc_retina.errors import UserError

LOG_INTERVAL_S = 30.0

Meter = Callable[[], tuple[int, int]]
"""Returns how much is done and how much there is."""


_is_quiet = ContextVar("is_quiet", default=False)


def say(text: str) -> None:
    if not _is_quiet.get():
        print(text, flush=True)


@contextmanager
def quiet() -> Iterator[None]:
    """Show no message or progress from this thread: for a command that another one runs."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def format_bytes(count: float) -> str:
    power = min(4, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


@contextmanager
def progress(unit: str, meter: Meter, interval_s: float = 0.5) -> Iterator[None]:
    """Show `meter` for as long as the block runs."""
    if _is_quiet.get():
        yield
        return
    display, pause_s = (_bar, interval_s) if sys.stdout.isatty() else (_lines, LOG_INTERVAL_S)
    with display(unit) as show, polling(lambda: show(*meter()), lambda: pause_s):
        yield


@contextmanager
def polling(poll: Callable[[], None], pause_s: Callable[[], float]) -> Iterator[None]:
    """Call `poll` in a thread, after each pause, for as long as the block runs."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(pause_s()):
            with suppress(OSError, UserError):  # such as an input that is not made yet
                poll()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextmanager
def _lines(unit: str) -> Iterator[Callable[[int, int], None]]:
    yield lambda done, total: say(f"{time.strftime('%H:%M:%S')} {done:,} of {total:,} {unit}")


@contextmanager
def _bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True) as bar:
        task = bar.add_task(unit, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
