"""`export`: a set as PNG files and a CSV, in a folder or one zip."""

import io
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.work import Sweep
from hpc_retina.errors import UserError
from hpc_retina.settings.export import ExportSettings
from hpc_retina.store.atomic import atomic_write, read_json, write_json
from hpc_retina.store.formats import FORMAT, check_format
from hpc_retina.store.sets import ImageSet
from hpc_retina.store.tables import write_csv

MANIFEST, TABLE = "export.json", "images.csv"
_UNSAFE = re.compile(r'[\x00-\x1f<>:"\\|?*%]|(?<![^/])\.|^/')


def export(set: str | Path, **options: Any) -> Path:
    """Write `set` to the folder or zip `out`. Keywords are the command's flags."""
    work = Export(ExportSettings.check({"set": set, **options}))
    out = launch(work)
    if work.zipped and not (work.options.slurm or work.options.dry_run):
        shutil.rmtree(work.out, ignore_errors=True)
    return out


def file_name(image_id: str) -> str:
    """An id as a relative path that any system accepts and that cannot leave its folder."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", image_id) + ".png"


@dataclass
class Export(Sweep):
    """A part is a zip: of one shard's PNG files or, once they are in the folder, of nothing."""

    options: ExportSettings

    command = "export"

    @property
    def zipped(self) -> bool:
        return self.options.out.suffix.lower() == ".zip"

    @property
    def out(self) -> Path:
        target = self.options.out
        return target.with_name(f"{target.name}.work") if self.zipped else target

    @cached_property
    def source(self) -> ImageSet:
        return ImageSet(self.options.set, self.options.where)

    def upstream(self) -> Sequence[Path]:
        return [self.options.set]

    def settings(self) -> dict[str, Any]:
        return self.options.recorded("set")

    def inputs(self) -> dict[str, Any]:
        return {"set": self.source.identity}

    def _manifest(self) -> dict[str, Any] | None:
        target = self.options.out
        if not (target if self.zipped else target / MANIFEST).exists():
            return None
        try:
            path = zipfile.Path(target, MANIFEST) if self.zipped else None
            manifest = json.loads(path.read_bytes()) if path else read_json(target / MANIFEST)
        except (zipfile.BadZipFile, KeyError, FileNotFoundError, IsADirectoryError):
            raise UserError(f"{target} exists and is not an export. Choose a new --out.") from None
        check_format(target, manifest.get("format"))
        return dict(manifest)

    def recorded_recipe(self) -> dict[str, Any] | None:
        return (self._manifest() or {}).get("recipe")

    def finished(self) -> bool:
        return self._manifest() is not None

    def plan(self) -> list[str]:
        return [self.source.describe()]

    def parts(self) -> Sequence[Path]:
        return [self.out / "parts" / f"{shard:05}.zip" for shard in self.source.shard_counts]

    def make(self, index: int, path: Path) -> None:
        with atomic_write(path) as scratch, zipfile.ZipFile(scratch, "w") as part:
            for name, png in self._files(int(path.stem)):
                if self.zipped:
                    part.writestr(name, png)
                else:
                    file = self.out / os.fsdecode(name.encode())  # UTF-8 in any locale
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(png)

    def _files(self, shard: int) -> Iterator[tuple[str, bytes]]:
        source = self.source
        table = source.shard_table(shard)
        for position, image_id in zip(table.index, table["id"], strict=True):
            name = file_name(image_id)
            yield f"images/{name}", _png(source.image(position))
            if self.options.masks:
                yield f"masks/field_of_view/{name}", _png(source.mask(position))
                for kind in source.annotations:
                    if table.at[position, f"has_{kind}"]:
                        yield f"masks/{kind}/{name}", _png(source.annotation(kind, position))

    def finish(self) -> None:
        table = self.source.table
        files = pd.Series([f"images/{file_name(name)}" for name in table["id"]], table.index)
        write_csv(self.out / TABLE, pd.concat([files.rename("file"), table], axis=1))
        manifest = {
            "format": FORMAT,
            "kind": "export",
            "count": len(table),
            "recipe": self.recipe(),
        }
        if self.zipped:
            with atomic_write(self.options.out) as scratch, zipfile.ZipFile(scratch, "w") as whole:
                for path in self.parts():
                    with zipfile.ZipFile(path) as part:
                        for member in part.infolist():
                            whole.writestr(member.filename, part.read(member))
                whole.write(self.out / TABLE, TABLE)
                whole.writestr(MANIFEST, json.dumps(manifest, indent=1))
            (self.out / TABLE).unlink()
        else:
            write_json(self.out / MANIFEST, manifest)
        shutil.rmtree(self.out / "parts")

    def summary(self) -> list[str]:
        count = (self._manifest() or {})["count"]
        return [f"{self.options.out}: {count:,} PNG files, listed in {TABLE}."]


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
