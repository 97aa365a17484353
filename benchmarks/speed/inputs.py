"""The sets and runs that are timed, made on first use."""

import contextlib
import io
import shutil
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import hpc_retina
from hpc_retina.cli.demo import write_phantoms


def quietly(command: str, *arguments: Any, **options: Any) -> Path:
    with contextlib.redirect_stdout(io.StringIO()):
        return getattr(hpc_retina, command)(*arguments, **options)


class Inputs:
    def __init__(self, out: Path, data: Path | None) -> None:
        self.out, self._data = out, data
        out.mkdir(parents=True, exist_ok=True)

    def real(self, name: str) -> Path:
        return self._data / name if self._data else sys.exit("This row needs --data.")

    def empty(self, name: str) -> Path:
        """A path at which nothing is, so that no command finds its work done."""
        shutil.rmtree(self.out / name, ignore_errors=True)
        return self.out / name

    @cached_property
    def labels(self) -> list[Path]:
        return sorted(self.real("fundus/eyepacs/labels").glob("Label_EyeQ_*.csv"))

    @cached_property
    def large(self) -> Path:
        """A set of 256 px."""
        if not self._data:
            labels = write_phantoms(self.out / "phantoms", 200)
            return quietly("ingest", labels.parent, labels=labels, out=self.out / "phantoms256")
        options = {"dataset": "eyepacs", "labels": self.labels, "out": self.out / "eyepacs256"}
        return quietly("ingest", self.real("fundus/eyepacs"), **options)

    def eyeq(self, size: int) -> Path:
        options = {"labels": self.labels, "size": size, "out": self.out / f"eyeq{size}"}
        return quietly("ingest", self.real("fundus/eyepacs_200px"), **options)

    def run(self, method: str, data: Path, preset: str, **options: Any) -> Path:
        out = self.out / f"{method}-{preset}-{data.name}"
        return quietly("train", method, data=data, preset=preset, out=out, **options)
