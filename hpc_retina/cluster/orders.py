"""What every process of one attempt is given, and how the attempt begins and ends."""

import pickle
import secrets
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hpc_retina.cluster.claims import JOB, Claim
from hpc_retina.cluster.recipes import check_repeat, pin
from hpc_retina.cluster.work import Work
from hpc_retina.errors import UserError, describe
from hpc_retina.store.atomic import SCRATCH_PATTERN, write_text


@dataclass(frozen=True)
class Order:
    """Small and quick to unpickle: a Slurm task must reach its signal handlers early."""

    claim: Claim
    workers: int
    awaited: tuple[Path, ...] = ()
    """Inputs that other jobs were still making at submission."""
    parts_done: frozenset[int] = frozenset()
    """A sweep's parts that were there at submission; the tasks divide the rest."""

    @property
    def private(self) -> Path:
        """Only the owner can enter it, and it is removed when the attempt ends."""
        return self.claim.out / JOB / "private"

    @property
    def logs(self) -> Path:
        return self.claim.out / JOB / "logs"

    def issue(self, work: Work) -> None:
        """Clear up after earlier attempts, and leave `work` where other processes find it."""
        shutil.rmtree(self.private, ignore_errors=True)
        self.private.mkdir(mode=0o700, exist_ok=True)
        self.logs.mkdir(exist_ok=True)
        (self.private / "work.pickle").write_bytes(pickle.dumps(work))

    def load(self) -> Work:
        work: Work = pickle.loads((self.private / "work.pickle").read_bytes())
        return work

    def begin(self) -> Work:
        """The work, once its inputs have been checked again where and when it runs."""
        work = self.load()
        for folder in self.awaited:
            claim = Claim.newest(folder)
            if claim and (claim.failure or not claim.ended):
                cause = claim.failure or f"{claim.holder} ended before it was finished."
                raise UserError(f"The input {folder} was not made.\n{cause}")
        recipe = work.recipe()
        check_repeat(work, recipe, in_progress=True)
        if self.awaited:
            pin(work, recipe)
        return work

    def report(self, error: BaseException) -> None:
        """Leave a worker's error for the process that ends the attempt."""
        if not isinstance(error, UserError | OSError):
            traceback.print_exception(error)
        write_text(self.private / "errors" / f"{secrets.token_hex(4)}.txt", describe(error))

    def forget_errors(self) -> None:
        shutil.rmtree(self.private / "errors", ignore_errors=True)

    def errors(self) -> list[str]:
        """Oldest first: later ones are often its consequences."""
        files = sorted((self.private / "errors").glob("*.txt"), key=lambda f: f.stat().st_mtime_ns)
        return list(dict.fromkeys(file.read_text(encoding="utf-8") for file in files))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(error)
            raise SystemExit(1) from None

    def finish(self, work: Work) -> None:
        """Write the folder's last file and give up the claim."""
        for pattern in (SCRATCH_PATTERN, f"[!.]*/{SCRATCH_PATTERN}"):
            for scratch in work.out.glob(pattern):  # left by killed processes
                scratch.unlink(missing_ok=True)
        work.finish()
        self.end()

    def end(self, error: BaseException | None = None) -> None:
        shutil.rmtree(self.private, ignore_errors=True)
        self.claim.end(describe(error) if error else None)

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with suppress(OSError):  # a full disk must not hide the first error
                self.end(error)
            raise
