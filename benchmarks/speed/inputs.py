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
    def __init__(self, out: Path, data: Path | None, vessel_gan: Path | None, brief: bool) -> None:
        self.out, self.brief = out.absolute(), brief
        self._data, self.vessel_gan = data and data.absolute(), vessel_gan
        out.mkdir(parents=True, exist_ok=True)

    def amount(self, full: int, brief: int) -> int:
        return brief if self.brief else full

    def real(self, name: str) -> Path:
        return self._data / name if self._data else sys.exit("This row needs --data.")

    def empty(self, name: str) -> Path:
        """A path at which nothing is, so that no command finds its work done."""
        shutil.rmtree(self.out / name, ignore_errors=True)
        return self.out / name

    def photographs(self, source: str, count: int) -> Path:
        """A folder with `count` of the photographs below `source`, evenly spaced."""
        files = sorted(self.real(source).rglob("*.jp*g"))
        folder = self.out / "photographs" / f"{Path(source).name}-{count}"
        folder.mkdir(parents=True, exist_ok=True)
        for file in files[:: len(files) // count][:count]:
            if not (folder / file.name).exists():
                shutil.copyfile(file, folder / file.name)
        return folder

    @property
    def labels(self) -> list[Path]:
        return sorted(self.real("fundus/eyepacs/labels").glob("Label_EyeQ_*.csv"))

    @cached_property
    def large(self) -> Path:
        """A set of 256 px with quality labels."""
        if not self._data:
            labels = write_phantoms(self.out / "phantoms", 200)
            return quietly("ingest", labels.parent, labels=labels, out=self.out / "phantoms256")
        files = self.photographs("fundus/eyepacs", self.amount(400, 100))
        return quietly("ingest", files, labels=self.labels, out=self.out / "eyepacs256")

    @cached_property
    def vessels(self) -> Path:
        """DRIVE, with its masks."""
        return quietly("ingest", self.real("fundus/drive"), dataset="drive", out=self.out / "drive")

    @cached_property
    def scans(self) -> Path:
        folder = self.real("oct/duke_dme")
        return quietly("ingest", folder, dataset="duke-dme", out=self.out / "duke")

    def run(self, method: str, data: Path, preset: str, **options: Any) -> Path:
        """A briefly trained run. Its weights do not change how long it takes to apply."""
        out = self.out / f"{method}-{preset}-{data.name}"
        options = {"validations": 1, "compile": False, **options}
        return quietly("train", method, data=data, preset=preset, out=out, **options)

    def generator(self, method: str, preset: str = "cpu") -> Path:
        """A generative run at 256 px, with a screen for the train split of `large`."""
        options = {"size": 256, "batch_size": 4, "images": 8, "where": "split=train"}
        return self.run(method, self.large, preset, **options)
