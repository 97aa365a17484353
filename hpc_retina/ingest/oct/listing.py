"""OCT files in a listing of the sources: which files belong together, and whether most are OCT."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct import pictures
from hpc_retina.ingest.oct.formats import (
    DICOM_SUFFIXES,
    PIXEL_FILE_SUFFIXES,
    SCAN_SUFFIXES,
    format_of,
)
from hpc_retina.ingest.sources import Entry, Listing, Reader, fold

SAMPLED_FILES = 12
MIN_OCT_SHARE = 0.25

_HEYEX_BSCAN = re.compile(rb"<Type>OCT</Type>|<Modality>OCT</Modality>")
_NAMED_FILE = {
    "xml": re.compile(rb"<ExamURL>\s*([^<]*?)\s*</ExamURL>"),
    "mhd": re.compile(rb"^ElementDataFile\s*=\s*(.*?)\s*$", re.MULTILINE),
}
"""Where each kind of header names the files that hold its pixels."""

Place = tuple[str, str]
"""A listed file's folder and name, in no particular letter case."""


def attach_companions(listing: Listing) -> None:
    """Move the files that a header names from the listing into that header's `companions`.

    An export's pictures would otherwise pass for photographs. XML files that are not HEYEX
    exports of an OCT scan are dropped, like any other file that holds no image.
    """
    if not any(entry.suffix in SCAN_SUFFIXES for entry in listing.images):
        return
    listed = {_place(entry): entry for entry in listing.images}
    headers: dict[Entry, Entry] = {}
    with closing(Reader()) as reader:
        for entry, data in reader.in_order([e for e in listing.images if e.suffix in _NAMED_FILE]):
            if isinstance(data, Unusable):
                listing.skipped.append((entry.name, str(data)))
            elif entry.suffix == "mhd" or _HEYEX_BSCAN.search(data):
                names = [
                    n.decode(errors="replace") for n in _NAMED_FILE[entry.suffix].findall(data)
                ]
                if companions := _files_beside(entry, names, listed):
                    headers[entry] = replace(entry, companions=companions)
                else:
                    listing.skipped.append((entry.name, "its pixels are in no file beside it"))
    claimed = {companion for header in headers.values() for companion in header.companions}
    kept = []
    for entry in listing.images:
        if entry in claimed or (entry.suffix in _NAMED_FILE and entry not in headers):
            continue
        if entry.suffix in PIXEL_FILE_SUFFIXES:
            listing.skipped.append((entry.name, "it holds raw pixels, and no .mhd header names it"))
        elif _repeats_a_cirrus_cube(entry, listed):
            listing.skipped.append((entry.name, "the same scan is read from its cube_z.img"))
        else:
            kept.append(headers.get(entry, entry))
    listing.images = kept


def file_name(path: str) -> str:
    """The last part of a path or URL, from any operating system."""
    return re.split(r"[/\\]", path)[-1]


def _place(entry: Entry) -> Place:
    folder, _, name = fold(f"{entry.folder}/{entry.name}").rpartition("/")
    return folder, name


def _files_beside(
    header: Entry, paths: Sequence[str], listed: Mapping[Place, Entry]
) -> tuple[Entry, ...]:
    """A header holds the paths of the computer that wrote it, so only their last parts count."""
    folder, _ = _place(header)
    companions = []
    for name in dict.fromkeys(map(file_name, paths)):
        on_disk = header.files[0].parent / name
        if (folder, fold(name)) in listed:
            companions.append(listed[folder, fold(name)])
        elif header.address is None and on_disk.is_file():  # the header alone was given as a source
            relative = header.name.removesuffix(file_name(header.name)) + name
            size = on_disk.stat().st_size
            companions.append(replace(header, name=relative, size=size, files=(on_disk,)))
    return tuple(companions)


def _repeats_a_cirrus_cube(entry: Entry, listed: Mapping[Place, Entry]) -> bool:
    """A Cirrus exports each cube twice: as it was scanned, and with its B-scans aligned."""
    folder, name = _place(entry)
    aligned = name.removesuffix("cube_raw.img") + "cube_z.img"
    return name.endswith("cube_raw.img") and (folder, aligned) in listed


def mostly_scans(entries: Sequence[Entry]) -> bool:
    """Whether a quarter or more are OCT: exports often bring pictures of the fundus along."""
    certain = sum(format_of(entry.suffix).always_oct for entry in entries)
    unsure = [entry for entry in entries if entry.suffix in DICOM_SUFFIXES | {"tif", "tiff"}]
    # At random, since even steps could fall on every export's picture of the fundus.
    sample = [unsure[i] for i in np.random.default_rng(0).permutation(len(unsure))[:SAMPLED_FILES]]
    with closing(Reader()) as reader:
        sampled_scans = sum(_is_scan(data) for _, data in reader.in_order(sample))
    scans = certain + len(unsure) * sampled_scans / max(len(sample), 1)
    return scans > 0 and scans >= MIN_OCT_SHARE * sum(entry.suffix != "mat" for entry in entries)


def _is_scan(data: bytes | Unusable) -> bool:
    if isinstance(data, bytes):
        with suppress(Unusable), decoding_errors():
            if data[128:132] != b"DICM":
                return pictures.is_stack(data)
            from hpc_retina.ingest.oct.dicom import is_oct

            return is_oct(data)
    return False


def set_scans_aside(listing: Listing) -> None:
    """Take the OCT files out of a listing of photographs, and list them as skipped."""
    reason = "it is an OCT file among photographs: ingest it into another set, with --modality oct"
    listing.skipped += [(e.name, reason) for e in listing.images if format_of(e.suffix).always_oct]
    listing.images = [entry for entry in listing.images if entry.suffix not in SCAN_SUFFIXES]
