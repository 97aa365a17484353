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
from typing import Any

_NAME = re.compile(r"(.*)\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)(\.\d{3})?", re.IGNORECASE)


class Unusable(Exception):
    """A file is at fault, so trying again would not help. The text is the reason."""


def archive_stem(name: str) -> str | None:
    """`train` for `train.zip` or `train.zip.002`; None for what is no archive."""
    match = _NAME.fullmatch(name)
    return match[1] if match else None


def archive_parts(path: Path) -> tuple[Path, ...]:
    """All the files of the archive that `path` is, or is one part of."""
    if not path.suffix[1:].isdigit():
        return (path,)
    own = re.compile(re.escape(path.stem) + r"\.\d{3}")
    return tuple(sorted(file for file in path.parent.iterdir() if own.fullmatch(file.name)))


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
def _blaming_the_archive(what: str) -> Iterator[None]:
    """Faults in the bytes become `Unusable`; the filesystem's own errors, with an errno, pass."""
    faults = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
    try:
        yield
    except (*faults, OSError, RuntimeError, ValueError) as error:
        if getattr(error, "errno", None):
            raise
        raise Unusable(f"{what} ({str(error).splitlines()[0] if str(error) else 'EOF'})") from None


class Archive:
    """A member is addressed by its place in a zip's directory, or by its offset in a tar."""

    _BROKEN = "the archive is damaged or cut short, or one of its parts is missing"

    def __init__(self, parts: Sequence[Path]) -> None:
        if parts[0].suffix[1:].isdigit():
            numbers = {int(part.suffix[1:]) for part in parts}
            for number in sorted(set(range(1, max(numbers))) - numbers):
                raise Unusable(f"its part {parts[0].stem}.{number:03} is missing")
        self._stream = io.BufferedReader(_Joined(parts))
        self._file: zipfile.ZipFile | tarfile.TarFile
        with _blaming_the_archive(self._BROKEN):
            if re.search(r"\.zip(\.\d+)?$", parts[0].name, re.IGNORECASE):
                self._file = zipfile.ZipFile(self._stream)
            else:
                self._file = tarfile.open(fileobj=self._stream)  # noqa: SIM115

    def members(self) -> Iterator[tuple[str, int, int | None]]:
        """Name, size and address (None for a link), in the order that is quickest to read."""
        with _blaming_the_archive(self._BROKEN):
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
                raise Unusable(self._BROKEN)

    def read(self, address: int, count: int) -> bytes:
        with _blaming_the_archive("its archive cannot unpack it"):
            if isinstance(self._file, zipfile.ZipFile):
                with self._file.open(self._file.infolist()[address]) as member:
                    return member.read(count)
            assert self._file.fileobj
            self._file.fileobj.seek(address)
            return self._file.fileobj.read(count)

    def close(self) -> None:
        self._file.close()
        self._stream.close()
