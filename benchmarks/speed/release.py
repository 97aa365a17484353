"""This code beside release 0.1.0, at equal settings: those of the folders that 0.1.0 makes."""

import io
import json
import subprocess
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from inputs import Inputs
from timing import script, spread

import hpc_retina

RELEASE = "0034902"
"""The commit of 0.1.0."""
CODES = ("old", "new")
CHECKOUT = Path(hpc_retina.__file__).parent.parent


def release(inputs: Inputs) -> list[str]:
    (folder := inputs.empty("release")).mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE, "hpc_retina"], cwd=CHECKOUT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "code", filter="data")

    def call(code: str, command: str, first: object, **options: Any) -> float:
        path = folder / "code" if code == "old" else CHECKOUT
        words = [command, first, json.dumps(options, default=str)]
        return script("either_release.py", words, folder, PYTHONPATH=str(path))["seconds"]

    photographs = inputs.photographs("fundus/eyepacs_200px", inputs.amount(130, 80))
    call("old", "ingest", photographs, labels=inputs.labels, size=128, out="set")
    times: dict[str, list[tuple[float, float]]] = {}
    for method in ("gan", "enhancer"):
        rounds = times[f"A step of the `cpu` {method}"] = []
        for number in range(inputs.amount(2, 1)):
            run = f"{method}-{number}"
            old = call("old", "steps", method, data="set", preset="cpu", out=run)
            config = f"{run}/config.toml"
            new = call("new", "steps", method, data="set", config=config, out=f"new-{run}")
            rounds.append((old, new))

    short = {"data": "set", "images": inputs.amount(800, 8), "batch_size": 8, "validations": 1}
    call("old", "train", "grader", preset="cpu", where="split=train", out="grader", **short)
    call("old", "train", "gan", preset="smoke", size=64, out="generator", **short)
    call("old", "generate", "generator", count=inputs.amount(24, 8), out="drawn")
    times["`grade` with a DINOv2 grader"] = [
        tuple(call(code, "grade", "grader", data="set", out=f"{code}-grades") for code in CODES)
    ]
    times["A first `assess`"] = [
        tuple(
            call(code, "assess", "drawn", reference="set", cache=f"{code}-cache", out=code)
            for code in CODES
        )
    ]
    lines = []
    for name, rounds in times.items():
        old, new = np.transpose(rounds)
        detail = f"{np.median(new):.3g} s against {np.median(old):.3g} s."
        lines.append(f"{name}, against 0.1.0: {spread(old / new)}. {detail}")
    return [*lines, f"    Largest difference of a probability: {_probability_gap(folder):.2g}"]


def _probability_gap(folder: Path) -> float:
    old, new = (pd.read_csv(folder / f"{code}-grades" / "grades.csv") for code in CODES)
    columns = [name for name in old if name.startswith("p_")]
    return float(np.abs(old[columns] - new[columns]).to_numpy().max())
