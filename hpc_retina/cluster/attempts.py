"""Who is making a folder. `job/claims/` holds a numbered file for each attempt, its claim.

The highest number holds the folder. To take over, a command creates the next number. Only one
command can do that, so no lock is needed.
"""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil

from hpc_retina.cluster.slurm import scheduler
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import WRITE_GUARDS, has_appeared, read_json, write_json
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.manifests import JOB

_HEARTBEAT_S = 20
_SILENCE_S = 180
"""A process on another host counts as dead once its claim has not been touched for this long."""
_CLAIM_FILE = re.compile(r"\d{6}\.\w+|\..*")


class TakenOver(UserError):
    """Another command has claimed the folder, so this one may no longer write there."""


@dataclass
class Attempt:
    """One command's try at making a folder, in a local process or in Slurm jobs."""

    path: Path
    folder: str
    inode: int
    """Together with `folder`, this tells the claimed folder from a copy of it."""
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
    """The inputs that were being made at submission, and the name of each one's claim file."""
    ended: bool = False
    failure: str | None = None

    @classmethod
    def newest(cls, out: Path) -> "Attempt | None":
        paths = sorted((out / JOB / "claims").glob("[0-9]" * 6 + ".json"))
        return cls.read(paths[-1]) if paths else None

    @classmethod
    def read(cls, path: Path) -> "Attempt":
        values = read_versioned(path, "attempt")
        if has_appeared(ending := path.with_suffix(".ended")):
            values |= {"ended": True, **read_json(ending)}
        return cls(path, **values)

    @classmethod
    def take(
        cls, out: Path, after: "Attempt | None", slurm_command: str | None, **facts: Any
    ) -> "Attempt | None":
        """Claim `out`, whose last attempt `after` is dead. None if another command was quicker."""
        require_usable(out)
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
        attempt.guard_writes()
        return attempt

    @property
    def out(self) -> Path:
        return self.path.parents[2]

    @property
    def logs(self) -> Path:
        return self.out / JOB / "logs"

    @property
    def private(self) -> Path:
        """A folder that only its owner can enter. It is removed when the attempt ends."""
        return self.out / JOB / "private"

    @property
    def cancel_file(self) -> Path:
        """Creating this file asks the attempt to save its work and stop."""
        return self.path.with_suffix(".cancelled")

    @property
    def holder(self) -> str:
        """The Slurm job or process that runs the attempt, in words."""
        if self.job_ids:
            return f"Slurm job {' and '.join(self.job_ids)}"
        return f"process {self.pid} on {self.host}"

    def save(self, *, exclusive: bool = False) -> None:
        values = {k: v for k, v in asdict(self).items() if k not in ("path", "ended", "failure")}
        write_versioned(self.path, "attempt", values, exclusive=exclusive)

    def record_jobs(self, job_ids: list[str]) -> None:
        self.job_ids = job_ids
        self.save()
        WRITE_GUARDS.pop(self.out, None)  # from here on, the jobs write and this process does not

    def end(self, failure: str | None = None) -> None:
        # A file of its own: a job can end while its submitter is still recording its ids.
        write_json(self.path.with_suffix(".ended"), {"failure": failure})
        WRITE_GUARDS.pop(self.out, None)

    def holds_claim(self) -> bool:
        """Whether no other command has claimed the folder since, as may happen during a pause."""
        newest = Attempt.newest(self.out)
        identity = attrgetter("path", "host", "pid", "process_start")
        return newest is not None and identity(newest) == identity(self)

    def guard_writes(self) -> None:
        """Make each atomic write of this process into the folder check the claim first."""

        def check(path: Path) -> None:
            if path.parent != self.path.parent and not self.holds_claim():
                raise TakenOver(
                    f"Another command has taken over {self.out}, so this one has stopped without "
                    "changing it.\nRun `hpc-retina status` on the folder to see how far it is."
                )

        WRITE_GUARDS[self.out] = check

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
        """Whether it is still queued or running. Raises SchedulerSilent if Slurm cannot say."""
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
            # A wrong clock can date a claim in the future, which must not block for ever.
            return abs(time.time() - self.path.stat().st_mtime) < _SILENCE_S
        try:
            process = psutil.Process(self.pid)
            # A reused pid has another start time. The clock may have been adjusted a little.
            same = abs(process.create_time() - self.process_start) < 10
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Touch the claim regularly, since other hosts cannot see that this process is alive."""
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


def require_usable(out: Path) -> None:
    """Refuse a folder whose `job/` is the user's own, or that this user could only half change."""
    job = out / JOB
    claims = job / "claims"
    if claims.is_dir():
        ours = all(_CLAIM_FILE.fullmatch(file.name) for file in claims.iterdir())
    else:  # a command that is just starting has made `job/`, and is about to make `claims/`
        ours = not job.exists() or (job.is_dir() and set(job.iterdir()) <= {claims})
    if not ours:
        raise UserError(f"{job} holds files that hpc-retina did not make. Choose a new --out.")
    folders = [path for depth in (1, 2, 3) for path in out.glob("*/" * depth) if path.is_dir()]
    for path in [*folders, *out.glob("*.jsonl")]:
        if not os.access(path, os.R_OK | os.W_OK):
            raise UserError(
                f"You have no permission to write to {path}, so nothing was changed.\n"
                f"Ask its owner to run `chmod -R g+rwX {out}`, or work on a copy of the folder."
            )
