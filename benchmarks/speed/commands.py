"""Every command and Python function, on one image and on many."""

import contextlib
import io
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from inputs import Inputs
from timing import COMMAND, check, command, measured, race, report, seconds

from hpc_retina import load_model, open_set
from hpc_retina.cli.main import main

ON_PHOTOGRAPHS = [
    "ingest photographs --out set",
    "verify set",
    "export set --out files",
    "degrade --data set --out degraded",
    "enhance builtin:enhancer --data degraded --out enhanced",
    "enhance builtin:enhancer --files photographs --out enhanced-files",
    "grade builtin:quality --data set --out grades",
    "grade builtin:quality --files photographs --out graded-files",
    "assess enhanced --input degraded --reference set --no-segment --out gains",
    "compare gains --out table",
    "generate {gan} --count {count} --out drawn",
]
SLOW_ON_PHOTOGRAPHS = [
    "ingest photographs --size 512 --out set",
    "segment builtin:vessels --data set --out vessels",
    "segment builtin:vessels --files photographs --out vessel-files",
    "segment builtin:lesions --files photographs --out lesion-files",
    "assess vessels --out measures",
]
ON_VOLUMES = [
    "ingest volumes --dataset duke-dme --out scans",
    "segment {layers} --data scans --out segmented",
    "assess segmented --out thickness",
]


def commands(inputs: Inputs) -> None:
    """Each command in this process, so without its imports. One more input's cost is the slope."""
    runs = {
        "gan": inputs.generator("gan"),
        "layers": inputs.run("layers", inputs.scans, "cpu", images=8, where="split=train"),
    }
    groups = (
        (ON_PHOTOGRAPHS, "image", inputs.amount(100, 9)),
        (SLOW_ON_PHOTOGRAPHS, "image", inputs.amount(20, 3)),
        (ON_VOLUMES, "volume", inputs.amount(4, 2)),
    )
    for lines, unit, many in groups:
        times = {}
        for count in (1, many, 1):  # the first round imports what the commands need
            times[count] = _time_commands(inputs, lines, count, runs)
        for line, one, all_ in zip(lines, times[1], times[many], strict=True):
            further = f"{1000 * (all_ - one) / (many - 1):.0f} ms for each further {unit}"
            name = line.partition(" --out")[0]
            print(f"{name}: {one:.2f} s for 1, {all_:.2f} s for {many}; {further}.", flush=True)


def _time_commands(
    inputs: Inputs, lines: list[str], count: int, runs: dict[str, object]
) -> list[float]:
    (folder := inputs.empty("commands")).mkdir()
    (folder / "photographs").symlink_to(inputs.photographs("fundus/odir", count))
    (folder / "volumes").mkdir()
    for file in sorted(inputs.real("oct/duke_dme").glob("*.mat"))[:count]:
        (folder / "volumes" / file.name).symlink_to(file)

    def run(line: str) -> None:
        if main([word.format(count=count, **runs) for word in line.split()]):
            sys.exit(f"`{line}` failed.")

    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        return [seconds(partial(run, line)) for line in lines]


def functions(inputs: Inputs) -> None:
    files = sorted(inputs.photographs("fundus/odir", inputs.amount(5, 2)).iterdir())
    calls = {"quality": "grade", "enhancer": "enhance", "vessels": "segment", "lesions": "segment"}
    for name, method in calls.items():
        loading = seconds(partial(load_model, f"builtin:{name}"))
        call = getattr(load_model(f"builtin:{name}"), method)
        _report_calls(f"builtin:{name}.{method}", loading, [partial(call, file) for file in files])
    run = inputs.generator("gan")
    loading, model = seconds(partial(load_model, run)), load_model(run)
    _report_calls("gan.sample", loading, [partial(model.sample, [n]) for n in range(9)])
    loading, items = seconds(partial(open_set, inputs.large)), open_set(inputs.large)
    _report_calls("open_set[i]", loading, [partial(items.__getitem__, n) for n in range(100)])


def _report_calls(name: str, loading_s: float, calls: list[Callable[[], object]]) -> None:
    first, *later = (1000 * seconds(call) for call in calls)
    detail = f"The first takes {first:.0f} ms, and loading {1000 * loading_s:.0f} ms."
    report(f"{name}, ms a call", np.array(later), detail)


def start(inputs: Inputs) -> None:
    for words in (["--help"], ["train", "enhancer", "--help"], ["status", inputs.large]):
        work = {"": lambda words=words: command(*words)}
        name = " ".join(word for word in words if isinstance(word, str))
        report(f"Seconds for {name}", race(inputs.amount(3, 1), work, time.perf_counter)[""], "")
        traced = [sys.executable, "-X", "importtime", COMMAND, *map(str, words)]
        lines = subprocess.run(traced, capture_output=True, text=True, check=True).stderr
        names = {line.rpartition("|")[2].strip() for line in lines.splitlines()}
        check("Imports of torch or Ray", len(names & {"torch", "ray"}), 0)
    one = inputs.photographs("fundus/odir", 1)
    for words in (["ingest", one], ["enhance", "builtin:enhancer", "--files", one]):
        cost = measured([*words, "--out", inputs.empty("one")], inputs.out)
        print(
            f"{words[0]} of one file in a new process: {cost['import_s'] + cost['work_s']:.1f} s "
            f"and {cost['peak_mb']:.0f} MB."
        )
