"""What the sweeps that turn a set into a table and a report have in common."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from hpc_retina.cluster.work import Sweep
from hpc_retina.store.atomic import read_json, write_json
from hpc_retina.store.formats import FORMAT, check_format
from hpc_retina.store.sets import ImageSet

REPORT, METRICS = "report.html", "metrics.json"


class TableSweep(Sweep):
    """Each part holds the rows for one shard of `source`."""

    manifest: ClassVar[str]
    """The file that is written last."""

    @property
    @abstractmethod
    def source(self) -> ImageSet:
        """The input; implement it as a `cached_property`."""

    @abstractmethod
    def measure(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows for one shard's `table`, which is indexed by position in the set."""

    @abstractmethod
    def conclude(self, rows: pd.DataFrame) -> dict[str, Any]:
        """Write the table and the report. Returns the manifest's facts, `summary` among them."""

    def parts(self) -> Sequence[Path]:
        return [self.out / "parts" / f"{shard:05}.json" for shard in self.source.shard_counts]

    def plan(self) -> list[str]:
        return [self.source.describe()]

    def make(self, index: int, path: Path) -> None:
        rows = self.measure(self.source.shard_table(int(path.stem)))
        cells = rows.astype(object).where(rows.notna(), None)
        write_json(path, {"format": FORMAT, "rows": cells.to_dict("records")})

    def finish(self) -> None:
        records = []
        for part in self.parts():
            content = read_json(part)
            check_format(part, content.get("format"))
            records += content["rows"]
        facts = self.conclude(pd.DataFrame(records))
        files = sorted(file.name for file in self.out.glob("[!.]*.*") if file.name != self.manifest)
        manifest = {"format": FORMAT, **facts, "files": files, "recipe": self.recipe()}
        write_json(self.out / self.manifest, manifest)
        shutil.rmtree(self.out / "parts")

    def _recorded(self) -> dict[str, Any]:
        path = self.out / self.manifest
        if not path.exists():
            return {}
        manifest: dict[str, Any] = read_json(path)
        check_format(path, manifest.get("format"))
        return manifest

    def recorded_recipe(self) -> dict[str, Any] | None:
        return self._recorded().get("recipe")

    def finished(self) -> bool:
        manifest = self._recorded()
        return bool(manifest) and all((self.out / name).exists() for name in manifest["files"])

    def summary(self) -> list[str]:
        return [*self._recorded()["summary"], f"Report: {self.out / REPORT}"]
