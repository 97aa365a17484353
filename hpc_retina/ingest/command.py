"""`ingest`: photographs or OCT scans and their labels into a set."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import archive_stem
from hpc_retina.ingest.catalogue import Catalogue, make_catalogue
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.fundus.job import PhotographIngestion
from hpc_retina.ingest.ledger import Ledger, lay_out
from hpc_retina.ingest.oct.config import MAX_UM, MIN_UM
from hpc_retina.ingest.oct.files import mostly_scans
from hpc_retina.ingest.oct.job import ScanIngestion
from hpc_retina.ingest.patients import default_key_path, make_key
from hpc_retina.ingest.recipes import Part, load_recipe
from hpc_retina.ingest.sources import SCAN_SUFFIXES, Entry, Listing, list_sources

_WITH_HEADERS = ("", "dcm", "dicom", "vol", "e2e")


def ingest(sources: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Make the set `out` from `sources`, or append to it. Keywords are the command's flags."""
    checked = IngestSettings.check({"sources": sources, **options})
    facts = checked.scan_facts() or ({} if checked.modality == "oct" else None)
    parts = [
        part.with_flags(checked.pattern, checked.columns, facts)
        for part in load_recipe(checked.dataset)
    ]
    tables = [table for path in dict.fromkeys(checked.labels) for table in _tables_at(path)]
    listing = list_sources(checked.sources, checked.out)
    earlier = Ledger.read(checked.out)
    modality = _modality(checked, parts, listing, earlier)
    work = ScanIngestion if modality == "oct" else PhotographIngestion
    if modality == "fundus":
        _set_scans_aside(listing)
    settled = earlier.columns() if earlier else None
    catalogue = make_catalogue(listing, tables, parts, work.noun, settled)
    if modality == "oct":
        _check_spacings(catalogue)
    layout = lay_out(catalogue, earlier, modality, partial(work.divide, checked), checked.out)
    key_path = None
    if any(item.entry.suffix in _WITH_HEADERS and not item.pages for item in catalogue.items):
        key_path = checked.patient_key or default_key_path()
        if not (checked.dry_run or checked.patient_key):
            make_key(key_path)
    return launch(work(checked, parts, catalogue, layout, key_path))


def _modality(
    options: IngestSettings, parts: Sequence[Part], listing: Listing, earlier: Ledger | None
) -> str:
    said = "oct" if any(part.oct for part in parts) else options.modality
    if options.modality and said != options.modality:
        raise UserError(f"{options.dataset} is a recipe for OCT scans. Leave out --modality.")
    if earlier and said not in (None, earlier.modality):
        raise UserError(
            f"{options.out} was made with --modality {earlier.modality}. Choose a new --out."
        )
    if not said and listing.images and all(entry.suffix == "mat" for entry in listing.images):
        raise UserError(
            f"{listing.images[0].name} is a MATLAB file, whose variables a recipe must name.\n"
            "Pass --dataset duke-dme, or a recipe of your own."
        )
    modality = said or (earlier and earlier.modality)
    modality = modality or ("oct" if mostly_scans(listing.images) else "fundus")
    if modality == "oct" and "size" in options.model_fields_set:
        raise UserError(
            "OCT scans keep their own size. Leave out --size, or for photographs pass "
            "--modality fundus."
        )
    return modality


def _set_scans_aside(listing: Listing) -> None:
    reason = "it is an OCT file among photographs: ingest those apart, with --modality oct"
    listing.skipped += [(e.name, reason) for e in listing.images if e.suffix in ("vol", "e2e")]
    listing.images = [entry for entry in listing.images if entry.suffix not in SCAN_SUFFIXES]


def _check_spacings(catalogue: Catalogue) -> None:
    for item in catalogue.items:
        for name, most in MAX_UM.items():
            value = item.labels.get(name, -1)
            if isinstance(value, str):  # one odd cell makes text of the whole column
                odd = not value.replace(".", "", 1).isdigit() and value != ""
            else:
                odd = value != -1 and (value < MIN_UM or value > most)
            if odd:
                raise UserError(
                    f"The {name} of {item.entry.name} is {value!r}.\nWrite a number of "
                    f"micrometres from {MIN_UM} to {most}, or empty the cell."
                )


def _tables_at(path: Path) -> list[Entry]:
    if path.is_file() and not archive_stem(path.name):
        return [Entry(path.name, path.stat().st_size, 0, os.fspath(path.parent), (path,))]
    if not (tables := list_sources([path]).tables):
        raise UserError(f"{path} holds no CSV or xlsx table. Check the path.")
    return tables
