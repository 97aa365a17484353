"""Listing the files in folders and archives, and reading their bytes."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Archive, Unusable, archive_parts, archive_stem

MAX_FILE_BYTES = 512 * 2**20
MAX_SCAN_BYTES = 2048 * 2**20
MAX_FILES = 2_000_000

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png tif tiff ppm pgm pnm bmp gif webp jp2 dcm dicom".split()  # noqa: SIM905
)
SCAN_SUFFIXES = frozenset({"vol", "e2e", "mat"})
TABLE_SUFFIXES = frozenset({"csv", "tsv", "xlsx"})
_SUFFIXES = IMAGE_SUFFIXES | SCAN_SUFFIXES | TABLE_SUFFIXES
_FOREIGN_SCANS = frozenset({"fda", "fds", "oct", "sdb"})
_FOREIGN_SUFFIXES = frozenset(
    "heic heif avif jxl psd dng cr2 cr3 nef arw raw 7z rar gz bz2 xz".split()  # noqa: SIM905
)
_DICOM_HEAD = 132
_SYSTEM_NAMES = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle")
"""How the names of hidden files, Excel's locks, thumbnails and deleted files begin."""
_DENIED = "permission to read it is denied"


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    """Relative to its source, and with the source's own name in front if there are several."""
    size: int
    source: int
    folder: str
    """The path that `name` is relative to, for matching a recipe's patterns."""
    files: tuple[Path, ...]
    """The file itself, or its archive's parts."""
    address: int | None = None
    """Within that archive."""

    @property
    def suffix(self) -> str:
        return split_suffix(self.name)[1]

    @property
    def stem(self) -> str:
        return split_suffix(self.name)[0].rpartition("/")[2]

    @property
    def folders(self) -> list[str]:
        return fold(f"{self.folder}/{self.name}").split("/")[:-1]

    def matches(self, glob: str) -> bool:
        """Whether the end of its path fits `glob`, in any letter case."""
        if "**/" in glob.lstrip("*/"):
            # Only from the source down: a folder far above it may be named test or train too.
            inside = fold(f"/{self.folder.rpartition('/')[2]}/{self.name}")
            return fnmatchcase(inside, "*/" + fold(glob).replace("**/", "*"))
        wanted = fold(glob).replace("**/", "").split("/")
        path = fold(f"{self.folder}/{self.name}").split("/")
        return len(path) >= len(wanted) and all(map(fnmatchcase, path[-len(wanted) :], wanted))


def fold(text: str) -> str:
    """For comparing names that were typed, or stored by another operating system."""
    return unicodedata.normalize("NFC", text).casefold()


def split_suffix(name: str) -> tuple[str, str]:
    """Only a known suffix is one: DICOM files are often named by a dotted number."""
    stem, _, suffix = name.rpartition(".")
    known = stem and suffix.lower() in _SUFFIXES
    return (stem, suffix.lower()) if known else (name, "")


@dataclass
class Listing:
    sources: list[Path] = field(default_factory=list)
    images: list[Entry] = field(default_factory=list)
    tables: list[Entry] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)


def list_sources(paths: Sequence[Path], out: Path | None = None) -> Listing:
    """Everything in `paths` but the folder `out`. A file that is given twice is listed once."""
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
    firsts = (archive_parts(p)[0] if p.is_file() and archive_stem(p.name) else p for p in paths)
    given = {path.resolve(): Path(os.path.normpath(path)) for path in firsts}
    outermost = [path for real, path in given.items() if given.keys().isdisjoint(real.parents)]
    lister = _Lister(Listing(outermost), out.resolve() if out else None)
    for number, path in enumerate(outermost):
        lister.add_source(number, path, named=len(outermost) > 1)
    return lister.listing


@dataclass
class _Lister:
    listing: Listing
    out: Path | None

    def add_source(self, number: int, path: Path, named: bool) -> None:
        stem = archive_stem(path.name) if path.is_file() else path.name
        if stem is None:
            self._add_file(Entry(_text(path.name), 0, number, str(path.parent), (path,)))
            return
        prefix = _text(f"{stem}/") if named else ""
        root = Entry(prefix, 0, number, str(path.parent if named else path.parent / stem), (path,))
        if path.is_dir():
            self._add_folder(root, {path.resolve()})
            return
        try:
            self._add_archive(root)
        except Unusable as error:
            raise UserError(f"{path}: {error}.\nDownload or copy it again.") from None

    def _add_folder(self, folder: Entry, above: set[Path]) -> None:
        for path in sorted(folder.files[0].iterdir()):
            entry = replace(folder, name=folder.name + _text(path.name), files=(path,))
            try:
                self._add_child(folder, entry, above)
            except PermissionError:  # such as lost+found
                self.listing.skipped.append((entry.name, _DENIED))
            except Unusable as error:
                self.listing.skipped.append((entry.name, str(error)))

    def _add_child(self, folder: Entry, entry: Entry, above: set[Path]) -> None:
        (path,) = entry.files
        if path.is_dir():
            real = path.resolve()
            ours = real == self.out or (path / "set.json").exists()
            if not ours and real not in above:  # a link can lead back up
                self._add_folder(replace(entry, name=f"{entry.name}/"), above | {real})
        elif (stem := archive_stem(path.name)) and path.is_file() and stem[0] != ".":
            if path == archive_parts(path)[0]:
                self._add_archive(replace(entry, name=f"{folder.name}{_text(stem)}/"))
        else:
            self._add_file(entry)

    def _add_file(self, entry: Entry) -> None:
        (path,) = entry.files
        if not path.is_file():
            self._add(entry, fault="it is a broken link, or not a regular file")
            return
        head = b""
        if _may_be_dicom(entry.name) and os.access(path, os.R_OK):
            with path.open("rb") as file:
                head = file.read(_DICOM_HEAD)
        self._add(replace(entry, size=path.stat().st_size), head)

    def _add_archive(self, root: Entry) -> None:
        parts, found = archive_parts(root.files[0]), []
        with closing(Archive(parts)) as archive:
            for member, size, address in archive.members():
                steps = [step for step in re.split(r"[/\\]", member) if step not in ("", ".", "..")]
                name = root.name + _text("/".join(steps))
                sniff = address is not None and _may_be_dicom(name)
                head = archive.read(address or 0, min(size, _DICOM_HEAD)) if sniff else b""
                found.append((Entry(name, size, root.source, root.folder, parts, address), head))
                _check_count(len(found))
        for entry, head in found:
            self._add(entry, head, "it is a link in an archive" if entry.address is None else "")

    def _add(self, entry: Entry, head: bytes = b"", fault: str = "") -> None:
        listing, steps = self.listing, entry.name.split("/")
        hidden = any(step.startswith(_SYSTEM_NAMES) for step in steps)
        if entry.suffix in TABLE_SUFFIXES:
            if not (hidden or fault):
                listing.tables.append(entry)
            return
        if archive_stem(steps[-1]):
            fault = fault or "an archive inside an archive is not read: unpack the outer one"
        elif steps[-1].rpartition(".")[2].lower() in _FOREIGN_SUFFIXES:
            fault = "this format is not read: unpack it, or convert it to PNG or TIFF"
        elif steps[-1].rpartition(".")[2].lower() in _FOREIGN_SCANS:
            fault = "this scanner's format is not read: export it as DICOM"
        elif not (entry.suffix or head.endswith(b"DICM")):
            return
        limit = MAX_SCAN_BYTES if entry.suffix in SCAN_SUFFIXES else MAX_FILE_BYTES
        if hidden:
            fault = "it is a hidden file"
        elif entry.size > limit:
            fault = fault or f"it is over the limit of {limit // 2**20:,} MB"
        if fault:
            listing.skipped.append((entry.name, fault))
        else:
            listing.images.append(entry)
            _check_count(len(listing.images))


def _check_count(count: int) -> None:
    if count > MAX_FILES:
        raise UserError(f"The sources hold over {MAX_FILES:,} files. Make several sets of them.")


def _may_be_dicom(name: str) -> bool:
    last = name.rpartition("/")[2]
    return last != "DICOMDIR" and ("." not in last or last.rpartition(".")[2].isdigit())


def _text(name: str) -> str:
    """A file name may be any bytes; a shard holds UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


class Reader:
    """Keeps its archive open, so that reading in the listed order never unpacks anything twice."""

    def __init__(self) -> None:
        self._open: tuple[tuple[Path, ...], Archive] | None = None

    def read(self, entry: Entry) -> bytes:
        """Raises `Unusable` for a fault of the file's, and OSError for one that may pass."""
        if entry.address is None:
            try:
                with entry.files[0].open("rb") as file:
                    data = file.read(entry.size + 1)
            except PermissionError:
                raise Unusable(_DENIED) from None
        else:
            data = self._archive(entry.files).read(entry.address, entry.size)
        if len(data) != entry.size:
            raise _changed(entry.files[0])
        return data

    def in_order(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, bytes | Unusable]]:
        """Read scattered entries in one pass over their archives."""
        for entry in sorted(entries, key=lambda entry: (entry.files, entry.address or 0)):
            try:
                yield entry, self.read(entry)
            except Unusable as error:
                yield entry, error

    def _archive(self, parts: tuple[Path, ...]) -> Archive:
        if self._open is None or self._open[0] != parts:
            self.close()
            try:
                self._open = parts, Archive(parts)
            except Unusable:
                raise _changed(parts[0]) from None
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None


def _changed(path: Path) -> UserError:
    return UserError(
        f"{path} has changed since it was listed.\n"
        "Wait until the sources are complete, then ingest them into a new --out."
    )
