"""What the sweeps that turn sets into a table and a report have in common."""

import shutil
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from hpc_retina.cluster.jobs import ArrayJob
from hpc_retina.store.atomic import write_json
from hpc_retina.store.formats import FORMAT, read_versioned
from hpc_retina.store.manifests import lost_shards
from hpc_retina.store.sets import MANIFEST, ShardedSet, read_manifest, summarise_set
from hpc_retina.store.shards import shard_paths


class SetJob(ArrayJob):
    """Each part is one shard of the set at `out`."""

    @abstractmethod
    def shard_count(self) -> int: ...

    def parts(self) -> Sequence[Path]:
        return shard_paths(self.out, self.shard_count())

    def recorded_recipe(self) -> dict[str, Any] | None:
        return read_manifest(self.out)["recipe"] if (self.out / MANIFEST).exists() else None

    def finished(self) -> bool:
        return (self.out / MANIFEST).exists() and not lost_shards(self.out, read_manifest(self.out))

    def prepare(self) -> None:
        """A whole set stays one while files are appended, for the jobs that are reading it."""
        manifest = self.out / MANIFEST
        if manifest.exists() and (lost := lost_shards(self.out, read_manifest(self.out))):
            for shard in lost:
                shard.unlink(missing_ok=True)
            manifest.unlink()

    def summary(self) -> list[str]:
        return summarise_set(self.out)


REPORT, METRICS, TABLE = "report.html", "metrics.json", "images.csv"
_REPORT_BYTES, _ROW_BYTES = 3 * 10**6, 600  # a row is in a part and in the table for a while


class TableJob(ArrayJob):
    """Each part holds the rows for one shard of one of `sources`."""

    manifest: ClassVar[str] = METRICS
    """The file that is written last."""
    uses_torch = True

    @abstractmethod
    def sources(self) -> Sequence[ShardedSet]: ...

    @abstractmethod
    def measure(self, source: int, shard: int) -> pd.DataFrame: ...

    @abstractmethod
    def conclude(self) -> dict[str, Any]:
        """Write the table and the report. Returns the manifest's facts, `summary` among them."""

    @cached_property
    def _shards(self) -> list[tuple[int, int]]:
        return [(n, shard) for n, one in enumerate(self.sources()) for shard in one.shard_counts]

    def parts(self) -> Sequence[Path]:
        return [self.out / "parts" / f"{source}-{shard:05}.json" for source, shard in self._shards]

    def plan(self) -> list[str]:
        return [source.describe() for source in self.sources()]

    def estimate(self) -> tuple[int, int]:
        rows = sum(sum(source.shard_counts.values()) for source in self.sources())
        return _REPORT_BYTES + rows * _ROW_BYTES, len(self._shards) + 8

    def make(self, index: int, path: Path) -> None:
        rows = self.measure(*self._shards[index])
        cells = rows.astype(object).where(rows.notna(), None)
        write_json(path, {"format": FORMAT, "columns": cells.to_dict("list")}, indent=None)

    def measured(self) -> Iterator[pd.DataFrame]:
        """The parts that have rows, one at a time."""
        for part in self.parts():
            if len(rows := pd.DataFrame(read_versioned(part)["columns"])):
                yield rows

    def finish(self) -> None:
        facts = self.conclude()
        files = sorted(file.name for file in self.out.glob("[!.]*.*") if file.name != self.manifest)
        manifest = {"format": FORMAT, **facts, "files": files, "recipe": self.recipe()}
        write_json(self.out / self.manifest, manifest)
        shutil.rmtree(self.out / "parts")

    def _recorded(self) -> dict[str, Any]:
        path = self.out / self.manifest
        return read_versioned(path) if path.exists() else {}

    def recorded_recipe(self) -> dict[str, Any] | None:
        return self._recorded().get("recipe")

    def finished(self) -> bool:
        manifest = self._recorded()
        return bool(manifest) and all((self.out / name).exists() for name in manifest["files"])

    def summary(self) -> list[str]:
        return [*self._recorded()["summary"], f"Report: {self.out / REPORT}"]
