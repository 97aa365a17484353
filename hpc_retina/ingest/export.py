"""`export`: a set as PNG and CSV files, in a folder or one zip."""

import io
import json
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from hpc_retina.cluster.jobs import ArrayJob, Recipe
from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.ingest.config import ExportSettings
from hpc_retina.ingest.data_card import DATA_CARD, data_card
from hpc_retina.ingest.export_table import ExportTable, safe_name
from hpc_retina.ingest.oct.export import volume_files
from hpc_retina.metrics.leakage import SEEN_BY_ENHANCER
from hpc_retina.store.atomic import atomic_write, check_may_write
from hpc_retina.store.formats import with_format, write_versioned
from hpc_retina.store.manifests import (
    EXPORT,
    JOB,
    RECIPE,
    count_by_folder,
    count_exported,
    export_is_whole,
    read_export,
    read_recipe,
)
from hpc_retina.store.sets import ImageSet, synthetic_notes, synthetic_origin
from hpc_retina.store.tables import write_csv
from hpc_retina.store.volumes import VolumeSet, open_any

ENHANCED_NOTE = "Enhanced by hpc-retina: not the camera's original."
_BOUNDARY_ROW_BYTES = 120

Files = Iterator[tuple[str, bytes]]
"""Each file's path within the export, and its content."""


def export(set: str | Path, **options: Any) -> Path:
    """Write `set` to the folder or zip `out`. Keywords are the command's flags."""
    job = ExportJob(ExportSettings.check({"set": set, **options}))
    out = launch(job)
    if job.zipped and not (job.options.slurm or job.options.dry_run):
        _remove_work_folder(job.out)
    return out


def _remove_work_folder(folder: Path) -> None:
    """Delete what `export` itself left in the folder beside a zip, and nothing else."""
    with suppress(UserError, OSError):
        if (folder / JOB / RECIPE).is_file() and (read_recipe(folder) or {})["command"] == "export":
            shutil.rmtree(folder / JOB)
            folder.rmdir()


@dataclass
class ExportJob(ArrayJob):
    """Each part is a zip of one shard's files. For a folder, it holds only their names."""

    options: ExportSettings

    command = "export"
    manifest = EXPORT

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

    @cached_property
    def table(self) -> ExportTable:
        return ExportTable(self.source, self.options.columns, self.options.hide_names)

    def inputs(self) -> dict[str, Any]:
        if self.options.nifti and isinstance(self.source, ImageSet):
            raise UserError(f"--nifti is for OCT sets, and {self.source.path} holds photographs.")
        return {"set": self.source.identity}

    def read_manifest(self) -> dict[str, Any]:
        target = self.options.out
        manifest = read_export(target)
        if not manifest and self.zipped and target.exists():
            raise UserError(f"{target} exists and is not an export. Choose a new --out.")
        return manifest or {}

    def finished(self) -> bool:
        if not (manifest := self.read_manifest()):
            return False
        if not self.zipped:
            return export_is_whole(manifest, count_exported(self.out))
        with zipfile.ZipFile(self.options.out) as archive:
            return export_is_whole(manifest, count_by_folder(archive.namelist()))

    def prepare(self) -> None:
        if not self.zipped:  # it is unfinished until every missing file is back
            (self.out / EXPORT).unlink(missing_ok=True)

    def plan(self) -> list[str]:
        lines = [self.source.describe(), f"Columns: {', '.join(self.table.columns)}."]
        if self.table.left_out:
            lines.append(
                f"Left out, unless --columns names them: {', '.join(self.table.left_out)}."
            )
        return lines

    def parts(self) -> Sequence[Path]:
        return [self.out / "parts" / f"{shard:05}.zip" for shard in self.source.shard_counts]

    def make(self, index: int, path: Path) -> None:
        with atomic_write(path) as scratch, zipfile.ZipFile(scratch, "w") as part:
            for name, content in self._files(int(path.stem)):
                part.writestr(name, content if self.zipped else b"")
                if not self.zipped:
                    _write_if_missing(self.out / os.fsdecode(name.encode()), content)  # as UTF-8

    def _files(self, shard: int) -> Files:
        source, masks = self.source, self.options.masks
        table = source.shard_table(shard)
        for position, row in zip(table.index, table.to_dict("records"), strict=True):
            name = safe_name(self.table.exported_id(row["id"]))
            if isinstance(source, ImageSet):
                yield from _image_files(source, position, row, f"{name}.png", masks)
            else:
                yield from volume_files(source.volume(position), name, masks, self.options.nifti)

    def estimate(self) -> tuple[int, int]:
        source, masks = self.source, self.options.masks
        table = source.table
        if isinstance(source, ImageSet):
            size = source.matching_bytes() // 2
            files = len(table) * (1 + int(masks) + len(source.predictions))
        else:
            has_pixels = source.kind == "volumes"
            size = source.matching_bytes() if has_pixels else 0
            size += _BOUNDARY_ROW_BYTES * int((table["labelled_scans"] * table["columns"]).sum())
            files = len(table) + int(table["scans"].sum()) * (int(has_pixels) + int(masks))
        # The parts of a zip stay until it is whole.
        return (2 * size, len(self.parts()) + 1) if self.zipped else (size, files + 2)

    def finish(self, recipe: Recipe) -> None:
        listing = self.out / f"{self.source.noun}.csv"
        if not listing.exists():
            write_csv(listing, self.table.pieces(self.options.nifti))
        origin = synthetic_origin(self.source.manifest)
        count, documents = sum(self.source.shard_counts.values()), [listing]
        if origin and isinstance(self.source, ImageSet):
            masks = self.source.annotations if self.options.masks else ()
            card = data_card(origin, count, self.source.size, masks)
            _write_if_missing(self.out / DATA_CARD, card.encode())
            documents.append(self.out / DATA_CARD)
        names = chain((document.name for document in documents), self._written_names())
        manifest = {
            "kind": "export",
            "count": count,
            "of": self.source.noun,
            "files": count_by_folder(names),
            "synthetic": origin and {key: origin[key] for key in origin if key != "run"},
            "recipe": recipe,
        }
        if self.zipped:
            self._write_zip(documents, manifest)
        elif export_is_whole(manifest, count_exported(self.out)):
            write_versioned(self.out / EXPORT, "export", manifest)
        shutil.rmtree(self.out / "parts")
        if not self.read_manifest():
            raise UserError(f"Files were deleted from {self.out} meanwhile. Repeat the command.")

    def _written_names(self) -> Iterator[str]:
        for path in self.parts():
            with zipfile.ZipFile(path) as part:
                yield from part.namelist()

    def _write_zip(self, documents: Sequence[Path], manifest: dict[str, Any]) -> None:
        with atomic_write(self.options.out) as scratch, zipfile.ZipFile(scratch, "w") as whole:
            for path in self.parts():
                with zipfile.ZipFile(path) as part:
                    for member in part.infolist():
                        whole.writestr(member.filename, part.read(member))
            for document in documents:
                whole.write(document, document.name)
            whole.writestr(EXPORT, json.dumps(with_format("export", manifest), indent=1))
            check_may_write(self.out)  # the zip lies outside the claimed folder
        for document in documents:
            document.unlink()

    def summary(self) -> list[str]:
        manifest = self.read_manifest()
        noun = manifest["of"]
        what = "PNG files" if noun == "images" else noun
        return [
            f"{self.options.out}: {manifest['count']:,} {what}, listed in {noun}.csv.",
            *synthetic_notes(synthetic_origin(self.source.manifest)),
        ]


def _write_if_missing(file: Path, content: bytes) -> None:
    """A file that is there is kept, since users edit exported masks and boundaries."""
    if not (file.exists() and file.stat().st_size):
        with atomic_write(file, sync=False) as scratch:
            scratch.write_bytes(content)


def _image_files(source: ImageSet, position: int, row: Any, name: str, masks: bool) -> Files:
    notes = synthetic_notes(synthetic_origin(source.manifest))
    if SEEN_BY_ENHANCER in row:
        notes.append(ENHANCED_NOTE)
    yield f"images/{name}", _png(source.image(position), " ".join(notes))
    for kind in source.predictions:
        positive = source.prediction(kind, position) >= 128
        yield f"predictions/{kind}/{name}", _png(positive * np.uint8(255))
    if masks:
        yield f"masks/field_of_view/{name}", _png(source.mask(position))
        for kind in source.annotations:
            if row[f"has_{kind}"]:
                yield f"masks/{kind}/{name}", _png(source.annotation(kind, position))


def _png(pixels: np.ndarray, description: str = "") -> bytes:
    buffer, text = io.BytesIO(), PngImagePlugin.PngInfo()
    if description:
        text.add_text("Description", description)
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3, pnginfo=text)
    return buffer.getvalue()
