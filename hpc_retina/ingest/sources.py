"""Listing the files in folders and archives, and reading their bytes."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Archive, Unusable, archive_parts, archive_stem
from hpc_retina.ingest.oct.formats import SCAN_SUFFIXES, UNREAD_SCAN_SUFFIXES
from hpc_retina.store.manifests import MANIFESTS

MAX_FILE_BYTES = 512 * 2**20
MAX_SCAN_BYTES = 2048 * 2**20
MAX_FILES = 2_000_000

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png tif tiff ppm pgm pnm bmp gif webp jp2 dcm dicom".split()  # noqa: SIM905
)
TABLE_SUFFIXES = frozenset({"csv", "tsv", "txt", "xlsx", "xlsm", "xlsb", "xls", "ods"})
_SUFFIXES = IMAGE_SUFFIXES | SCAN_SUFFIXES | TABLE_SUFFIXES
_UNREAD_SUFFIXES = frozenset(
    "heic heif avif jxl psd dng cr2 cr3 nef arw 7z rar gz bz2 xz".split()  # noqa: SIM905
)
_DICOM_HEAD = 132
_SYSTEM_NAMES = (".", "~$", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle")
"""How the names of hidden files, Excel's locks, thumbnails and deleted files begin."""
_DENIED = "permission to read it is denied"
_OUTPUT_MARKERS = (*MANIFESTS, "job/recipe.json")
"""Files by which a finished or unfinished output folder of hpc-retina is recognised."""
_STATES_FORMAT = re.compile(rb'^\{\s*"format": \d+,|"format": \d+\s*\}\s*$')
_MAX_MARKER_BYTES = 2**26
_OUR_OUTPUT = "it was written by hpc-retina: to ingest it, give it as a source of its own"


@dataclass(frozen=True, slots=True)
class Entry:
    """A file on disk or in an archive."""

    name: str
    """Relative to its source, and with the source's own name in front if there are several."""
    size: int
    source: int
    """The number of the source that holds it."""
    folder: str
    """The path that `name` is relative to, for matching a recipe's patterns."""
    files: tuple[Path, ...]
    """The file itself, or its archive's parts."""
    address: int | None = None
    """Where it lies in that archive."""
    companions: tuple["Entry", ...] = field(default=(), compare=False)
    """The files that it names: a HEYEX XML export's pictures, a MetaImage header's pixels."""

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
    """A name in one letter case and Unicode form, for comparing it with others."""
    return unicodedata.normalize("NFC", text).casefold()


def split_suffix(name: str) -> tuple[str, str]:
    """A name's stem and lower-case suffix. Only known suffixes count, since DICOM files are often
    named by a dotted number."""
    if name.lower().endswith((".nii.gz", ".ppm.gz")):
        return name[: -len(".nii.gz")], name[-len("nii.gz") :].lower()
    stem, _, suffix = name.rpartition(".")
    known = stem and suffix.lower() in _SUFFIXES
    return (stem, suffix.lower()) if known else (name, "")


@dataclass
class Listing:
    """The image files and tables in some sources, and the skipped files with their reasons."""

    sources: list[Path] = field(default_factory=list)
    images: list[Entry] = field(default_factory=list)
    tables: list[Entry] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)


def list_sources(
    paths: Sequence[Path], out: Path | None = None, always_enter: Collection[str] = ()
) -> Listing:
    """List the files in `paths`, each once.

    The folder `out` is left out, and so are sets, runs and exports that lie within a source,
    unless their folder's name is in `always_enter`.
    """
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
    firsts = (archive_parts(p)[0] if p.is_file() and archive_stem(p.name) else p for p in paths)
    given = {path.resolve(): Path(os.path.normpath(path)) for path in firsts}
    outermost = [path for real, path in given.items() if given.keys().isdisjoint(real.parents)]
    lister = _Lister(Listing(outermost), out.resolve() if out else None, always_enter)
    for number, path in enumerate(outermost):
        lister.add_source(number, path, named=len(outermost) > 1)
    return lister.listing


@dataclass
class _Lister:
    listing: Listing
    out: Path | None
    always_enter: Collection[str]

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
            self._add_archive(root, is_source=True)
        except Unusable as error:
            raise UserError(f"{path}: {error}.") from None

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
            if real == self.out or real in above:  # a link can lead back up
                return
            if path.name not in self.always_enter and _is_output_folder(path):
                raise Unusable(_OUR_OUTPUT)
            self._add_folder(replace(entry, name=f"{entry.name}/"), above | {real})
        elif (stem := archive_stem(path.name)) and path.is_file() and stem[0] != ".":
            if path == archive_parts(path)[0]:
                self._add_archive(replace(entry, name=f"{folder.name}{_text(stem)}/"), False)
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

    def _add_archive(self, root: Entry, is_source: bool) -> None:
        parts, members, outputs = archive_parts(root.files[0]), [], set()
        with closing(Archive(parts)) as archive:
            for member, size, address in archive.members():
                steps = [step for step in re.split(r"[/\\]", member) if step not in ("", ".", "..")]
                name = root.name + _text("/".join(steps))
                marker = next((m for m in _OUTPUT_MARKERS if f"/{name}".endswith(f"/{m}")), "")
                head = b""
                if address is not None and (marker or _may_be_dicom(name)):
                    with suppress(Unusable):
                        wanted = _MAX_MARKER_BYTES if marker else _DICOM_HEAD
                        head = archive.read(address, min(size, wanted))
                if marker and _STATES_FORMAT.search(head):
                    outputs.add(name.removesuffix(marker))
                entry = Entry(name, size, root.source, root.folder, parts, address)
                members.append((entry, b"" if marker else head))
                _check_count(len(members))
        left_out = tuple(
            folder
            for folder in sorted(outputs - {root.name} if is_source else outputs)
            if PurePosixPath(folder).name not in self.always_enter
        )
        self.listing.skipped += [(folder.rstrip("/"), _OUR_OUTPUT) for folder in left_out]
        for entry, head in members:
            if not entry.name.startswith(left_out):
                fault = "it is a link in an archive" if entry.address is None else ""
                self._add(entry, head, fault)

    def _add(self, entry: Entry, head: bytes = b"", fault: str = "") -> None:
        listing, steps = self.listing, entry.name.split("/")
        hidden = any(step.startswith(_SYSTEM_NAMES) for step in steps)
        if entry.suffix in TABLE_SUFFIXES:
            if not (hidden or fault):
                listing.tables.append(entry)
            return
        last_suffix = "" if entry.suffix else steps[-1].rpartition(".")[2].lower()
        if archive_stem(steps[-1]):
            fault = fault or "an archive inside an archive is not read: unpack the outer one"
        elif last_suffix in _UNREAD_SUFFIXES:
            fault = "this format is not read: unpack it, or convert it to PNG or TIFF"
        elif last_suffix in UNREAD_SCAN_SUFFIXES:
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


def _is_output_folder(folder: Path) -> bool:
    markers = (folder / name for name in _OUTPUT_MARKERS)
    return any(
        file.is_file()
        and file.stat().st_size < _MAX_MARKER_BYTES
        and _STATES_FORMAT.search(file.read_bytes())
        for file in markers
    )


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
    """Reads entries. It keeps an archive open, so that the listed order unpacks nothing twice."""

    def __init__(self) -> None:
        self._open: tuple[tuple[Path, ...], Archive] | None = None

    def read(self, entry: Entry) -> bytes:
        """Raises `Unusable` if the file is at fault, and OSError if a retry may succeed."""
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
