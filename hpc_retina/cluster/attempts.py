"""Who is making a folder. `job/claims/` holds a numbered file for each attempt; the highest rules.

Taking over means creating the next number, which only one contender can do, so no lock is needed.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from hpc_retina.cluster.slurm import scheduler
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import read_json, write_json
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import JOB

_HEARTBEAT_S, _SILENCE_S = 20, 180


@dataclass
class Attempt:
    path: Path
    folder: str
    inode: int
    """With `folder`, tells the claimed folder from a copy of it."""
    host: str
    pid: int
    process_start: float
    slurm_name: str | None = None
    job_ids: list[str] = field(default_factory=list)
    cluster: str = ""
    uid: int = field(default_factory=os.getuid)
    distributed: bool = False
    """Whether it has a checkpoint to save before it stops."""
    awaited: dict[str, str] = field(default_factory=dict)
    """The inputs that were being made at submission, and the claim on each."""
    ended: bool = False
    failure: str | None = None

    @classmethod
    def newest(cls, out: Path) -> "Attempt | None":
        paths = sorted((out / JOB / "claims").glob("[0-9]*.json"))
        return cls.read(paths[-1]) if paths else None

    @classmethod
    def read(cls, path: Path) -> "Attempt":
        values = read_versioned(path, "attempt")
        if (ending := path.with_suffix(".ended")).exists():
            values |= {"ended": True, **read_json(ending)}
        return cls(path, **values)

    @classmethod
    def take(
        cls, out: Path, after: "Attempt | None", slurm_command: str | None, **facts: Any
    ) -> "Attempt | None":
        """Claim `out` from the dead claim `after`. None if another command was quicker."""
        path = out / JOB / "claims" / f"{int(after.path.stem) + 1 if after else 0:06}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        attempt = cls(
            path,
            folder=str(out.resolve()),
            inode=out.stat().st_ino,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_start=psutil.Process().create_time(),
            slurm_name=slurm_command and f"hpc-retina-{slurm_command}-{secrets.token_hex(4)}",
            **facts,
        )
        try:
            attempt.save(exclusive=True)
        except FileExistsError:
            return None
        return attempt

    @property
    def out(self) -> Path:
        return self.path.parents[2]

    @property
    def logs(self) -> Path:
        return self.out / JOB / "logs"

    @property
    def private(self) -> Path:
        """Only the owner can enter it, and it is removed when the attempt ends."""
        return self.out / JOB / "private"

    @property
    def cancel_file(self) -> Path:
        """Asks the holder to save what it has and stop."""
        return self.path.with_suffix(".cancelled")

    @property
    def holder(self) -> str:
        if self.job_ids:
            return f"Slurm job {' and '.join(self.job_ids)}"
        return f"process {self.pid} on {self.host}"

    def save(self, *, exclusive: bool = False) -> None:
        values = {k: v for k, v in asdict(self).items() if k not in ("path", "ended", "failure")}
        write_versioned(self.path, "attempt", values, exclusive=exclusive)

    def record_jobs(self, job_ids: list[str]) -> None:
        self.job_ids = job_ids
        self.save()

    def end(self, failure: str | None = None) -> None:
        # A file of its own: a job can end while its submitter is still recording its ids.
        write_json(self.path.with_suffix(".ended"), {"failure": failure})

    def stands(self) -> bool:
        """Whether it has neither ended nor been taken over."""
        newest = Attempt.newest(self.out)
        return bool(newest and newest.slurm_name == self.slurm_name and not newest.ended)

    def waits_in_vain(self) -> bool:
        """Whether an input that it waits for has failed, and is being made anew."""
        for folder, name in self.awaited.items():
            newest = Attempt.newest(Path(folder))
            if newest and newest.path.name != name and not newest.ended:
                return True
        return False

    def alive(self, jobs: Callable[[str], list[scheduler.SlurmJob]] = scheduler.jobs_named) -> bool:
        """Raises SchedulerSilent where that cannot be told."""
        out = self.out
        if self.ended or (self.folder != str(out.resolve()) and self.inode != out.stat().st_ino):
            return False
        if not self.job_ids and self._process_alive():
            return True
        try:
            known = jobs(self.slurm_name) if self.slurm_name else []
            if self.cluster and not known:
                scheduler.require_sight_of(self.cluster, self.uid)
            return any(job.live for job in known)
        except UserError as error:
            raise scheduler.SchedulerSilent(
                f"Cannot tell whether {self.holder} is still making {out}: {error}\n"
                f"Try again where Slurm answers or, if the job has ended, delete {self.path}."
            ) from None

    def _process_alive(self) -> bool:
        if self.host != socket.gethostname():
            return time.time() - self.path.stat().st_mtime < _SILENCE_S
        try:
            process = psutil.Process(self.pid)
            # The start time tells a reused pid; it is read from a clock that may have been nudged.
            same = abs(process.create_time() - self.process_start) < 10
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Show other hosts, which cannot see this process, that it lives."""
        over = threading.Event()

        def beat() -> None:
            while not over.wait(_HEARTBEAT_S):
                with suppress(OSError):
                    os.utime(self.path)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            over.set()
