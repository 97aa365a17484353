"""A million images as a Slurm array, with a task killed on the way, beside a tenth as many.

    sudo python slurm/throwaway_cluster.py python benchmarks/million.py RUN OUT

RUN is a GAN or VAE of 64 px. The near-copy screen, which keeps nothing from one batch to the next,
is off to save time. Memory is each process's own high-water mark.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import hpc_retina
from hpc_retina.cluster.slurm.scheduler import max_array_tasks
from hpc_retina.cluster.status import job_statuses
from hpc_retina.store.sets import ImageSet


def tasks_of(out: Path) -> list[psutil.Process]:
    ours = []
    for process in psutil.process_iter(["name", "cmdline"]):
        words = process.info["cmdline"] or [""]
        if process.info["name"].startswith("python") and words[-1] == str(out / "job/logs"):
            ours.append(process)
    return ours


def attempt(run: Path, out: Path, count: int, kill_at: int | None = None) -> int:
    """Submit and follow the job. Returns the most kilobytes that any of its processes held."""
    hpc_retina.generate(run, count=count, out=out, screen=False, slurm="cpu", cpus=1, workers=1000)
    peak = 0
    for tick in range(sys.maxsize):
        for task in tasks_of(out):
            with suppress(OSError, IndexError, psutil.Error):
                status = Path(f"/proc/{task.pid}/status").read_text()
                peak = max(peak, int(status.split("VmHWM:")[1].split()[0]))
                writing = any(file.path.endswith(".partial") for file in task.open_files())
                if kill_at and writing and len(list(out.glob("shards/*.h5"))) >= kill_at:
                    task.kill()
                    kill_at = None
        if tick % 10 == 0 and (now := job_statuses([out])[0]).state not in ("running", "queued"):
            print(f"{out.name}: {now.state}. {now.detail}")
            break
        time.sleep(0.5)
    return peak


def main(run: Path, folder: Path, count: int = 1_000_000) -> None:
    tenth = attempt(run, folder / "tenth", count // 10)
    out = folder / "whole"
    peak = max(attempt(run, out, count, kill_at=count // 1100), attempt(run, out, count))
    images = ImageSet(out)
    numbers = [int(name.rpartition("-")[2]) for name in images.table["id"]]
    spots = range(0, count, 997)  # one or two in each shard
    drawn = hpc_retina.load_model(run).sample(spots)
    same = sum((images.image(n) == picture).all() for n, picture in zip(spots, drawn, strict=True))
    print(f"{len(images.shards):,} shards of {images.size} px, MaxArraySize {max_array_tasks()}")
    print(f"Each number once and in order: {numbers == list(range(count))}")
    print(f"Equal to the model's own image of that number: {same:,} of {len(spots):,}")
    print(f"Files and folders: {sum(1 for _ in out.rglob('*')):,}")
    print(f"Peak memory: {peak // 1024} MB, against {tenth // 1024} MB ({peak / tenth:.3f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
