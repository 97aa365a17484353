"""Zip and tar archives, whole or split into numbered parts, read without unpacking."""

import bisect
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

_NAME = re.compile(r"(.*)\.(zip|z\d\d|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)(\.\d{3})?", re.IGNORECASE)
_SPANNED_SUFFIX = re.compile(r"\.z\d\d", re.IGNORECASE)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_OTHER_ZIP_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
_SPANNED = (
    "it is part of a spanned zip (.z01, .z02 and so on, then .zip), which is not read. Unpack it "
    "with `7z x`, or join its parts with `zip -s 0 NAME.zip --out whole.zip`"
)
_BROKEN = "the archive is damaged or cut short, or one of its parts is missing"


class Unusable(Exception):
    """A file cannot be used, and trying again would not help. The text is the reason."""


def archive_stem(name: str) -> str | None:
    """`train` for `train.zip` or `train.zip.002`; None for what is no archive."""
    match = _NAME.fullmatch(name)
    return match[1] if match else None


def archive_parts(path: Path) -> tuple[Path, ...]:
    """All the files of the archive that `path` is, or is one part of."""
    if _SPANNED_SUFFIX.fullmatch(path.suffix) and path.with_suffix(".zip").is_file():
        return (path.with_suffix(".zip"),)
    if not path.suffix[1:].isdigit():
        return (path,)
    part_name = re.compile(re.escape(path.stem) + r"\.\d{3}")
    return tuple(sorted(file for file in path.parent.iterdir() if part_name.fullmatch(file.name)))


class _Joined(io.RawIOBase):
    """Several files read as one."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self._files: list[io.FileIO] = []
        self._files.extend(io.FileIO(part) for part in parts)
        self._starts = [0, *accumulate(part.stat().st_size for part in parts)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._starts[-1])[whence]
        if position < 0:
            raise OSError("an offset lies before the archive's start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        part = bisect.bisect_right(self._starts, self._position) - 1
        if part == len(self._files):
            return 0
        self._files[part].seek(self._position - self._starts[part])
        count = self._files[part].readinto(buffer) or 0
        self._position += count
        return count

    def close(self) -> None:
        for file in self._files:
            file.close()
        super().close()


@contextmanager
def _archive_errors(what: str) -> Iterator[None]:
    """Faults in the bytes become `Unusable`; the filesystem's own errors, with an errno, pass."""
    faults = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
    try:
        yield
    except (*faults, OSError, RuntimeError, ValueError) as error:
        if getattr(error, "errno", None):
            raise
        raise Unusable(f"{what} ({str(error).splitlines()[0] if str(error) else 'EOF'})") from None


def _open_zip(stream: IO[bytes]) -> zipfile.ZipFile:
    # The end record of a spanned zip's last part counts the parts before it.
    stream.seek(max(0, stream.seek(0, io.SEEK_END) - 22))
    end_record = stream.read(6)
    if end_record[:4] == b"PK\5\6" and end_record[4:] not in (b"\0\0", b"\xff\xff"):
        raise Unusable(_SPANNED)
    file = zipfile.ZipFile(stream)
    reasons = [_why_not_readable(info) for info in file.infolist() if info.file_size]
    if reasons and all(reasons):
        raise Unusable(reasons[0])
    return file


def _why_not_readable(member: zipfile.ZipInfo) -> str:
    if member.flag_bits & 1:
        return "it is protected by a password. Unpack the zip with `7z x`, and give the folder"
    if member.compress_type in _ZIP_METHODS:
        return ""
    method = _OTHER_ZIP_METHODS.get(member.compress_type, f"method {member.compress_type}")
    return (
        f"it is compressed with {method}, which is not read. Unpack the zip with `7z x` or "
        "`unzip`, and give the folder"
    )


class Archive:
    """An open zip or tar. A member's address is its index in a zip, or its offset in a tar."""

    def __init__(self, parts: Sequence[Path]) -> None:
        if parts[0].suffix[1:].isdigit():
            numbers = {int(part.suffix[1:]) for part in parts}
            for number in sorted(set(range(1, max(numbers))) - numbers):
                raise Unusable(f"its part {parts[0].stem}.{number:03} is missing")
        first_spans = (parts[0].with_suffix(suffix) for suffix in (".z01", ".Z01"))
        if _SPANNED_SUFFIX.fullmatch(parts[0].suffix):
            raise Unusable(_SPANNED)
        if parts[0].suffix.lower() == ".zip" and any(span.exists() for span in first_spans):
            raise Unusable(_SPANNED)
        self._stream = io.BufferedReader(_Joined(parts))
        self._file: zipfile.ZipFile | tarfile.TarFile
        with _archive_errors(_BROKEN):
            if re.search(r"\.zip(\.\d+)?$", parts[0].name, re.IGNORECASE):
                self._file = _open_zip(self._stream)
            else:
                self._file = tarfile.open(fileobj=self._stream)  # noqa: SIM115

    def members(self) -> Iterator[tuple[str, int, int | None]]:
        """Name, size and address (None for a link), in the order that is quickest to read."""
        with _archive_errors(_BROKEN):
            if isinstance(self._file, zipfile.ZipFile):
                entries = sorted(enumerate(self._file.infolist()), key=lambda e: e[1].filename)
                for place, entry in entries:
                    if not entry.is_dir():
                        yield entry.filename, entry.file_size, place
                return
            for member in self._file:
                if not member.isdir():
                    yield member.name, member.size, member.offset_data if member.isfile() else None
            # tarfile takes a cut at or in a header for the end, which is really a block of zeros.
            if self.read(self._file.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise Unusable(_BROKEN)

    def read(self, address: int, count: int) -> bytes:
        with _archive_errors("its archive cannot unpack it"):
            if isinstance(self._file, zipfile.ZipFile):
                info = self._file.infolist()[address]
                if reason := _why_not_readable(info):
                    raise Unusable(reason)
                with self._file.open(info) as member:
                    return member.read(count)
            assert self._file.fileobj
            self._file.fileobj.seek(address)
            return self._file.fileobj.read(count)

    def close(self) -> None:
        self._file.close()
        self._stream.close()
