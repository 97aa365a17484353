"""Array jobs by what they write: a set of shards, or a table with a report."""

import json
import math
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.jobs import ArrayJob, Recipe
from hpc_retina.store.atomic import atomic_write
from hpc_retina.store.formats import migrate, with_format, write_versioned
from hpc_retina.store.manifests import SET, lost_shards, set_aside
from hpc_retina.store.sets import ShardedSet, summarise_set
from hpc_retina.store.shards import shard_paths

REPORT, METRICS, TABLE = "report.html", "metrics.json", "images.csv"
_REPORT_BYTES = 3 * 10**6
_ROW_BYTES = 600  # for a while, a row is both in a part and in the table


class SetJob(ArrayJob):
    """Writes a set. Each part is one of its shards."""

    manifest = SET

    @abstractmethod
    def shard_count(self) -> int: ...

    def parts(self) -> Sequence[Path]:
        return shard_paths(self.out, self.shard_count())

    def finished(self) -> bool:
        manifest = self.read_manifest()
        return bool(manifest) and not lost_shards(self.out, manifest)

    def prepare(self) -> None:
        """The manifest stays: jobs may be reading the set, and a repair needs its checksums."""
        if manifest := self.read_manifest():
            for shard in filter(Path.exists, lost_shards(self.out, manifest)):
                set_aside(shard)

    def summary(self) -> list[str]:
        return summarise_set(self.out)


class TableJob(ArrayJob):
    """Writes a table and a report. Each part holds the rows for one shard of one of `sources`."""

    manifest = METRICS
    uses_torch = True

    @abstractmethod
    def sources(self) -> Sequence[ShardedSet]: ...

    @abstractmethod
    def measure(self, source: int, shard: int) -> pd.DataFrame:
        """The rows for one shard. A column holds what JSON can hold, or else numpy arrays."""

    @abstractmethod
    def conclude(self) -> dict[str, Any]:
        """Write the table and the report. Returns the manifest's facts, `summary` among them."""

    @cached_property
    def _shards(self) -> list[tuple[int, int]]:
        return [(n, shard) for n, one in enumerate(self.sources()) for shard in one.shard_counts]

    def parts(self) -> Sequence[Path]:
        return [self.out / "parts" / f"{source}-{shard:05}.npz" for source, shard in self._shards]

    def plan(self) -> list[str]:
        return [source.describe() for source in self.sources()]

    def estimate(self) -> tuple[int, int]:
        rows = sum(sum(source.shard_counts.values()) for source in self.sources())
        return _REPORT_BYTES + rows * _ROW_BYTES, len(self._shards) + 8

    def make(self, index: int, path: Path) -> None:
        write_rows(path, self.measure(*self._shards[index]))

    def measured(self) -> Iterator[pd.DataFrame]:
        """The parts that have rows, one at a time."""
        return (rows for rows in map(read_rows, self.parts()) if len(rows))

    def finish(self, recipe: Recipe) -> None:
        facts = self.conclude()
        files = sorted(file.name for file in self.out.glob("[!.]*.*") if file.name != self.manifest)
        manifest = {**facts, "files": files, "recipe": recipe}
        write_versioned(self.out / self.manifest, "result", manifest)
        shutil.rmtree(self.out / "parts")

    def finished(self) -> bool:
        manifest = self.read_manifest()
        return bool(manifest) and all((self.out / name).exists() for name in manifest["files"])

    def summary(self) -> list[str]:
        return [*self.read_manifest()["summary"], f"Report: {self.out / REPORT}"]


def write_rows(path: Path, rows: pd.DataFrame) -> None:
    """Store a table with its types. A column of arrays becomes one flat array and their shapes."""
    columns: dict[Any, list[Any]] = rows.astype(object).where(rows.notna(), None).to_dict("list")
    flat = {}
    for name, cells in columns.items():
        if arrays := [cell for cell in cells if isinstance(cell, np.ndarray)]:
            flat[name] = np.concatenate([array.ravel() for array in arrays])
            columns[name] = [None if cell is None else cell.shape for cell in cells]
    header = with_format("part", {"columns": columns, "arrays": list(flat)})
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.savez(file, *flat.values(), header=text)


def read_rows(path: Path) -> pd.DataFrame:
    """What `write_rows` stored."""
    with np.load(path) as stored:
        header = migrate(path, "part", json.loads(stored["header"].tobytes()))
        columns = header["columns"]
        for number, name in enumerate(header["arrays"]):
            flat, start = stored[f"arr_{number}"], 0
            cells = np.full(len(columns[name]), None)
            for row, shape in enumerate(columns[name]):
                if shape is not None:
                    cells[row] = flat[start : start + math.prod(shape)].reshape(shape)
                    start += cells[row].size
            columns[name] = cells
    return pd.DataFrame(columns)
