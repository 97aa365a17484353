"""Times one call of the package on the PYTHONPATH, which may be release 0.1.0, in CPU seconds.

    python either_release.py COMMAND FIRST_ARGUMENT KEYWORDS_AS_JSON

`train` is stopped after some steps, and only those are timed.
"""

import contextlib
import importlib
import io
import json
import sys
import time
from typing import Any

import hpc_retina
from hpc_retina.training import loop

WARM_UP_STEPS, TIMED_STEPS = 2, 8
"""One in eight of a GAN's steps has the gradient penalty."""
LIBRARIES = ["matplotlib.figure", "pandas", "scipy.ndimage", "scipy.stats", "sklearn.metrics"]


def seconds_for_a_step(method: str, options: dict[str, Any]) -> float:
    loop_class = getattr(loop, "TrainingLoop", None) or loop.Loop
    step, times = loop_class.step, []

    def timed_step(*arguments: Any) -> None:
        start = time.thread_time()
        step(*arguments)
        times.append(time.thread_time() - start)
        if len(times) == WARM_UP_STEPS + TIMED_STEPS:
            raise KeyboardInterrupt

    loop_class.step = timed_step
    with contextlib.suppress(KeyboardInterrupt):
        hpc_retina.train(method, **options)
    return sum(times[WARM_UP_STEPS:]) / TIMED_STEPS


def seconds_for(command: str, first: str, options: dict[str, Any]) -> float:
    for library in LIBRARIES:
        importlib.import_module(library)
    start = time.process_time()
    getattr(hpc_retina, command)(first, **options)
    return time.process_time() - start


if __name__ == "__main__":
    command, first, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    with contextlib.redirect_stdout(io.StringIO()):
        if command == "steps":
            seconds = seconds_for_a_step(first, options)
        else:
            seconds = seconds_for(command, first, options)
    print(json.dumps({"seconds": seconds}))
