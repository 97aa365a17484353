"""The names and columns that an export gives each image or volume."""

import hmac
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import pandas as pd

from hpc_retina.errors import UserError, suggest
from hpc_retina.ingest.oct.export import file_columns
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.store.sets import ImageSet, synthetic_origin
from hpc_retina.store.volumes import Spacing, VolumeSet

_STANDARD = {"id", "patient", "split", "patient_known", "quality", "dr_grade", "laterality"}
_STANDARD_FOR_IMAGES = {"circle_found", "seen_by_enhancer"}
_STANDARD_FOR_VOLUMES = {
    *("pattern", "scans", "rows", "columns", *Spacing._fields),
    *("drawn_by", "labelled_scans", "flagged_scans", "visit_days", "seen_by_model"),
}
_UNSAFE_IN_A_PATH = re.compile(r'[\x00-\x1f<>:"\\|?*%]|(?<![^/])\.|^/')


def safe_name(row_id: str) -> str:
    """An id as a relative path that any system accepts and that cannot leave its folder."""
    return _UNSAFE_IN_A_PATH.sub(lambda match: f"%{ord(match[0]):02X}", row_id)


class ExportTable:
    """The standard columns of a set and the `named` ones, as they may leave the site.

    Folders are often named after patients. Unless `source` is named, a code stands for each source
    folder that is part of an id or that serves as a patient id. With `hide_names`, codes stand for
    all ids and patient ids.
    """

    def __init__(
        self, source: ImageSet | VolumeSet, named: Sequence[str], hide_names: bool
    ) -> None:
        if hide_names and "source" in named:
            raise UserError("The column source holds the names that --hide-names hides. Drop one.")
        self._hide_names = hide_names
        self._source, self._keeps_folders = source, "source" in named
        self._origin = synthetic_origin(source.manifest)
        present = list(source.all_rows(next(iter(source.shard_counts))).columns)
        for name in named:
            if name not in present:
                raise UserError(f"{source.path} has no column {name}. {suggest(name, present)}")
        wanted = {*self._standard(present), *named}
        self.columns = [name for name in present if name in wanted]
        self.left_out = [name for name in present if name not in {*wanted, "fingerprint"}]

    def _standard(self, present: Sequence[str]) -> set[str]:
        if isinstance(self._source, VolumeSet):
            return _STANDARD | _STANDARD_FOR_VOLUMES
        names = _STANDARD | _STANDARD_FOR_IMAGES | {f"has_{n}" for n in self._source.annotations}
        if "degradation" in present:
            names |= {name for name in present if name.partition("_")[0] == "degradation"}
        if self._origin:
            names |= {"redraws", self._origin["condition"]}
        return names

    def exported_id(self, row_id: str) -> str:
        if self._hide_names:
            return self._code(row_id)
        folders, slash, stem = row_id.rpartition("/")
        return f"{self._code(folders)}/{stem}" if slash and not self._keeps_folders else row_id

    def pieces(self, nifti: bool) -> Iterator[pd.DataFrame]:
        """The table, one shard at a time. Its first columns say where each row's files are."""
        for shard in self._source.shard_counts:
            table = self._source.shard_table(shard)[self.columns]
            ids = table["id"].map(self.exported_id)
            patients = table["patient"].map(self._exported_patient)
            table = table.assign(
                id=ids, patient=patients.where(table["patient"] != table["id"], ids)
            )
            if self._origin:
                table = table.assign(synthetic=True, screened=bool(self._origin["screened"]))
            yield pd.concat([self._paths(ids.map(safe_name), table, nifti), table], axis=1)

    def _paths(self, names: pd.Series, table: pd.DataFrame, nifti: bool) -> pd.DataFrame:
        if isinstance(self._source, ImageSet):
            return pd.DataFrame({"file": "images/" + names + ".png"})
        return pd.DataFrame(file_columns(table, names, self._source.kind == "volumes", nifti))

    def _exported_patient(self, patient: str) -> str:
        hidden = not self._keeps_folders and ("/" in patient or patient in self._named_by_folder)
        return self._code(patient) if hidden or self._hide_names else patient

    @cached_property
    def _named_by_folder(self) -> set[str]:
        """The patients whose id is a source folder's name, and is not in their files' names."""
        patients = set()
        for shard in self._source.shard_counts:
            table = self._source.shard_table(shard)
            for patient, path in zip(table["patient"], table.get("source", ()), strict=False):
                *folders, file = path.split("/")
                if patient not in file and patient_key(patient) in map(patient_key, folders):
                    patients.add(patient)
        return patients

    def _code(self, name: str) -> str:
        """A keyed hash, so that names cannot be tried out. No export holds the key."""
        key = self._source.manifest["shards"][0]["sha256"].encode()
        return hmac.digest(key, name.encode(), "sha256").hex()[:16]
