"""The `ingest` command, which makes a set of photographs or OCT scans and their labels."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.errors import UserError
from hpc_retina.ingest.catalogue import Catalogue, EarlierSet
from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.fundus.job import PhotographIngestion
from hpc_retina.ingest.header_patients import default_key_path, make_key
from hpc_retina.ingest.label_tables import find_tables
from hpc_retina.ingest.ledger import Ledger, lay_out
from hpc_retina.ingest.like import AlignedIngestion
from hpc_retina.ingest.matching import make_catalogue
from hpc_retina.ingest.oct.formats import SUFFIXES_WITH_PATIENT
from hpc_retina.ingest.oct.job import ScanIngestion, check_scan_files
from hpc_retina.ingest.oct.listing import attach_companions, mostly_scans, set_scans_aside
from hpc_retina.ingest.recipes import Part, load_recipe
from hpc_retina.ingest.sources import Listing, list_sources
from hpc_retina.store.defaults import Defaults


def ingest(sources: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Make the set `out` from `sources`, or append to it. Keywords are the command's flags."""
    settings = IngestSettings.check({"sources": sources, **options})
    if settings.like:
        return launch(AlignedIngestion(settings, list_sources(settings.sources, settings.out)))
    defaults = Defaults(settings.out)
    settings = defaults.flags("ingest", settings)
    ledger = Ledger.read(settings.out)
    earlier = _earlier_set(ledger)
    recipe = load_recipe(settings.dataset, defaults)
    parts = [part.with_flags(settings.recipe_flags()) for part in recipe]
    tables, table_notes = find_tables(settings.labels, parts[0], earlier.first_rules)
    listing = list_sources(settings.sources, settings.out, earlier.folders)
    attach_companions(listing)
    modality = _modality(settings, parts, listing, ledger)
    job_type = ScanIngestion if modality == "oct" else PhotographIngestion
    if modality == "fundus":
        set_scans_aside(listing)
    catalogue = make_catalogue(listing, tables, parts, job_type.noun, earlier)
    catalogue.notes += table_notes
    if modality == "oct":
        check_scan_files(settings, catalogue.items)
    layout = lay_out(catalogue, ledger, modality, partial(job_type.divide, settings), settings.out)
    layout.ledger.name_cohort(settings.cohort, parts[0].cohort, settings.out)
    key_path = _patient_key(settings, catalogue)
    job = job_type(settings, parts, catalogue, layout, key_path, defaults=defaults.used)
    if isinstance(job, PhotographIngestion):
        job.check_first_masks()
    return launch(job)


def _earlier_set(ledger: Ledger | None) -> EarlierSet:
    if ledger is None:
        return EarlierSet()
    first_rules = ledger.rules == 1
    records = [record for batch in ledger.batches for record in batch.records]
    folders = (step for record in records for step in record["name"].split("/")[:-1])
    return EarlierSet(
        columns=ledger.columns(),
        patients={record["labels"].get("patient") for record in records},
        began_without_splits=not any("split" in r["labels"] for r in ledger.batches[0].records),
        first_rules=first_rules,
        folders=set(folders) if first_rules else (),
    )


def _patient_key(settings: IngestSettings, catalogue: Catalogue) -> Path | None:
    """The key's path if any file's header can name a patient. The default key is made here."""
    if not any(i.entry.suffix in SUFFIXES_WITH_PATIENT and not i.pages for i in catalogue.items):
        return None
    if not (settings.dry_run or settings.patient_key):
        make_key(default_key_path())
    return settings.patient_key or default_key_path()


def _modality(
    options: IngestSettings, parts: Sequence[Part], listing: Listing, earlier: Ledger | None
) -> str:
    stated = "oct" if any(part.oct for part in parts) else options.modality
    if options.modality and stated != options.modality:
        raise UserError(f"{options.dataset} is a recipe for OCT scans. Leave out --modality.")
    if earlier and stated not in (None, earlier.modality):
        raise UserError(
            f"{options.out} was made with --modality {earlier.modality}. Choose a new --out."
        )
    if not stated and listing.images and all(entry.suffix == "mat" for entry in listing.images):
        raise UserError(
            f"{listing.images[0].name} is a MATLAB file, whose variables a recipe must name.\n"
            "Pass --dataset duke-dme, or a recipe of your own."
        )
    modality = stated or (earlier and earlier.modality)
    modality = modality or ("oct" if mostly_scans(listing.images) else "fundus")
    if modality == "oct" and "size" in options.model_fields_set:
        raise UserError(
            "OCT scans keep their own size. Leave out --size, or for photographs pass "
            "--modality fundus."
        )
    return modality
