"""`export`: a set as PNG and CSV files, in a folder or one zip."""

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

from hpc_retina.cluster.jobs import ArrayJob, Recipe
from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.ingest.config import ExportSettings
from hpc_retina.store.atomic import atomic_write, read_json
from hpc_retina.store.bscans import layer_mask
from hpc_retina.store.formats import migrate, with_format, write_versioned
from hpc_retina.store.sets import ImageSet
from hpc_retina.store.tables import csv_text, write_csv
from hpc_retina.store.volumes import Volume, VolumeSet, open_any

MANIFEST = "export.json"
_ROW_BYTES = 120
_UNSAFE = re.compile(r'[\x00-\x1f<>:"\\|?*%]|(?<![^/])\.|^/')


def export(set: str | Path, **options: Any) -> Path:
    """Write `set` to the folder or zip `out`. Keywords are the command's flags."""
    work = ExportJob(ExportSettings.check({"set": set, **options}))
    out = launch(work)
    if work.zipped and not (work.options.slurm or work.options.dry_run):
        shutil.rmtree(work.out, ignore_errors=True)
    return out


def file_name(image_id: str) -> str:
    return safe_name(image_id) + ".png"


def safe_name(row_id: str) -> str:
    """An id as a relative path that any system accepts and that cannot leave its folder."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", row_id)


@dataclass
class ExportJob(ArrayJob):
    """A part is a zip: of one shard's files or, once they are in the folder, of nothing."""

    options: ExportSettings

    command = "export"
    manifest = MANIFEST

    @property
    def zipped(self) -> bool:
        return self.options.out.suffix.lower() == ".zip"

    @property
    def out(self) -> Path:
        target = self.options.out
        return target.with_name(f"{target.name}.work") if self.zipped else target

    @cached_property
    def source(self) -> ImageSet | VolumeSet:
        return open_any(self.options.set, self.options.where)

    def inputs(self) -> dict[str, Any]:
        return {"set": self.source.identity}

    def read_manifest(self) -> dict[str, Any]:
        target = self.options.out
        if not (target if self.zipped else target / MANIFEST).exists():
            return {}
        try:
            path = zipfile.Path(target, MANIFEST) if self.zipped else None
            manifest = json.loads(path.read_bytes()) if path else read_json(target / MANIFEST)
        except (zipfile.BadZipFile, KeyError, FileNotFoundError, IsADirectoryError):
            raise UserError(f"{target} exists and is not an export. Choose a new --out.") from None
        return migrate(target, "export", manifest)

    def finished(self) -> bool:
        return bool(self.read_manifest())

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
        source, masks = self.source, self.options.masks
        table = source.shard_table(shard)
        for position in table.index:
            if isinstance(source, ImageSet):
                yield from _image_files(source, position, table.loc[position], masks)
            else:
                yield from _volume_files(source.volume(position), masks)

    def estimate(self) -> tuple[int, int]:
        table, masks = self.source.table, self.options.masks
        if isinstance(self.source, ImageSet):
            size, files = self.source.matching_bytes() // 2, len(table) * (1 + masks)
        else:
            pixels = self.source.kind == "volumes"
            size = self.source.matching_bytes() * pixels
            size += _ROW_BYTES * int((table["labelled_scans"] * table["columns"]).sum())
            files = len(table) + int(table["scans"].sum()) * (pixels + masks)
        # The parts of a zip stay until it is whole.
        return (2 * size, len(self.parts()) + 1) if self.zipped else (size, files + 2)

    def _listing(self, shard: int) -> pd.DataFrame:
        table = self.source.shard_table(shard)
        names = table["id"].map(safe_name)
        files = {"file": "images/" + names + ".png"}
        if isinstance(self.source, VolumeSet):
            lines = ("boundaries/" + names + ".csv").where(table["drawn_by"] != "", "")
            folders = {"bscans_folder": "bscans/" + names} if self.source.kind == "volumes" else {}
            files = {**folders, "boundaries_file": lines}
        return pd.concat([pd.DataFrame(files), table], axis=1)

    def finish(self, recipe: Recipe) -> None:
        listing = f"{self.source.noun}.csv"
        write_csv(self.out / listing, map(self._listing, self.source.shard_counts))
        manifest = {
            "kind": "export",
            "count": sum(self.source.shard_counts.values()),
            "of": self.source.noun,
            "recipe": recipe,
        }
        if self.zipped:
            with atomic_write(self.options.out) as scratch, zipfile.ZipFile(scratch, "w") as whole:
                for path in self.parts():
                    with zipfile.ZipFile(path) as part:
                        for member in part.infolist():
                            whole.writestr(member.filename, part.read(member))
                whole.write(self.out / listing, listing)
                whole.writestr(MANIFEST, json.dumps(with_format("export", manifest), indent=1))
            (self.out / listing).unlink()
        else:
            write_versioned(self.out / MANIFEST, "export", manifest)
        shutil.rmtree(self.out / "parts")

    def summary(self) -> list[str]:
        manifest = self.read_manifest()
        assert manifest
        noun = manifest["of"]
        what = "PNG files" if noun == "images" else noun
        return [f"{self.options.out}: {manifest['count']:,} {what}, listed in {noun}.csv."]


def _image_files(
    source: ImageSet, position: int, row: Any, masks: bool
) -> Iterator[tuple[str, bytes]]:
    name = file_name(row["id"])
    yield f"images/{name}", _png(source.image(position))
    if masks:
        yield f"masks/field_of_view/{name}", _png(source.mask(position))
        for kind in source.annotations:
            if row[f"has_{kind}"]:
                yield f"masks/{kind}/{name}", _png(source.annotation(kind, position))


def _volume_files(volume: Volume, masks: bool) -> Iterator[tuple[str, bytes]]:
    name = safe_name(volume.id)
    for scan, pixels in enumerate(() if volume.bscans is None else volume.bscans):
        yield f"bscans/{name}/{scan:04}.png", _png(pixels)
    if volume.boundaries is None:
        return
    yield f"boundaries/{name}.csv", csv_text(_boundary_table(volume)).encode()
    for scan in np.flatnonzero(volume.labelled).tolist() if masks else ():
        yield f"masks/{name}/{scan:04}.png", _png(layer_mask(volume.boundaries[scan], volume.rows))


def _boundary_table(volume: Volume) -> pd.DataFrame:
    """A row for each column of each B-scan that has lines."""
    scans, columns = np.nonzero(np.repeat(volume.labelled[:, None], volume.shape[2], axis=1))
    table = {"scan": scans, "column": columns}
    if volume.flagged is not None:
        table["flagged"] = volume.flagged[scans]
    stacks = {
        "": volume.boundaries,
        " (second grader)": volume.second_boundaries,
        " (SD)": volume.uncertainty,
    }
    for ending, stack in stacks.items():
        for k, name in enumerate(volume.boundary_names):
            if stack is not None:
                table[name + ending] = stack[scans, k, columns].astype(float).round(3)
    return pd.DataFrame(table)


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
