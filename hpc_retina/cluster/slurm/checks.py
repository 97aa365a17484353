"""What `doctor` asks of the cluster and of its nodes."""

import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from hpc_retina.cluster import versions
from hpc_retina.cluster.distributed_jobs import NODES
from hpc_retina.cluster.ray.node import network_interface, own_address
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.requests import cpu_request, distributed_request, task_request
from hpc_retina.config.profiles import DEFAULT_PARTITION, Profile
from hpc_retina.console import format_bytes
from hpc_retina.errors import UserError, describe, suggest
from hpc_retina.store import pretrained
from hpc_retina.store.atomic import write_json, write_text

_ALL_REDUCE_TIMEOUT = timedelta(seconds=120)
_ALL_REDUCE_VALUES = 2**22


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`'s report."""

    good: bool | None
    """None for a note that stops no job."""
    text: str


def check_profile(profile: Profile) -> Iterator[Finding]:
    """Compare the profile with what sinfo, scontrol and `sbatch --test-only` say."""
    options = ("--all", "--Node", "-h", "-o", "%P|%a|%l|%c|%m|%G|%t")
    partitions: dict[str, list[list[str]]] = {}
    for name, *node in scheduler.table("sinfo", *options, cluster=profile.cluster):
        for key in [name.rstrip("*"), *([""] if name.endswith("*") else [])]:
            partitions.setdefault(key, []).append(node)
    cpu_partitions = {profile.cpu_partition} - {"", DEFAULT_PARTITION}
    for name in [*profile.partition.split(","), *cpu_partitions]:
        if name not in partitions:
            missing = f"There is no partition {name}." if name else "No partition is the default."
            yield Finding(False, f"{missing} {suggest(name, filter(None, partitions))}")
        elif name != profile.cpu_partition or name == profile.partition:
            yield from _check_partition(profile, name or "(default)", partitions[name])
    yield from _check_requests(profile)
    most = scheduler.max_array_tasks(profile.cluster)
    if most and most < profile.array_tasks:
        yield Finding(
            None, f"Arrays are cut from {profile.array_tasks} tasks to the site's {most}."
        )
    config = scheduler.site_config(profile.cluster)
    if config.get("AccountingStorageType", "").endswith(("none", "(null)")):
        yield Finding(None, "There is no accounting, so causes of failure are read from logs.")
    if "CANCEL" in config.get("PreemptMode", ""):
        yield Finding(None, "Preempted jobs are cancelled here: repeat the command to continue.")
    if profile.container and not Path(profile.container).expanduser().exists():
        yield Finding(False, f"The container {profile.container} does not exist.")


def _check_requests(profile: Profile) -> Iterator[Finding]:
    """Ask Slurm about each shape of job, since accounts and sites have rules of their own."""
    requests = {
        "training": distributed_request(profile),
        "an array task": task_request(profile),
        "a one-core job": cpu_request(profile),
    }
    for shape, request in requests.items():
        place = f"partition {request.profile.partition or '(default)'}"
        if refusal := request.refusal():
            yield Finding(False, f"Slurm would refuse {shape} in {place}: {refusal}")
        else:
            yield Finding(True, f"Slurm would accept {shape} in {place}, GPUs: {request.gpus}.")


def _check_partition(profile: Profile, name: str, nodes: list[list[str]]) -> Iterator[Finding]:
    available, limit = nodes[0][:2]
    if available != "up":
        yield Finding(False, f"Partition {name} is {available}.")
    if limit[0].isdigit() and Profile.check({"time": limit}).time < profile.time:
        yield Finding(
            False,
            f'Partition {name} allows {limit} at most. Set time = "{limit}": longer work is '
            "requeued by itself.",
        )
    kind = re.escape(profile.gpu_type + ":") if profile.gpu_type else r"(?:[^:,(]+:)?"
    offers = [
        (int(cpus), int(memory), sum(map(int, re.findall(rf"gpu:{kind}(\d+)(?![\w:])", gres))))
        for _, _, cpus, memory, gres, state in nodes
        if not state.startswith(("down", "drain", "fail"))
    ]
    needs = profile.cpus, profile.memory, profile.gpus
    fitting = sum(all(map(int.__ge__, offer, needs)) for offer in offers)
    shape = "{} CPUs, {} MB and {} GPUs"
    text = f"Partition {name} has {fitting} working nodes with {shape.format(*needs)}"
    if fitting >= profile.nodes:
        yield Finding(True, f"{text}.")
    else:
        largest = shape.format(*max(offers, key=lambda offer: offer[::-1], default=(0, 0, 0)))
        yield Finding(False, f"{text}, and the profile wants {profile.nodes}. Largest: {largest}.")


def check_machine(backbone: str) -> Iterator[Finding]:
    """This Python, its GPUs and its pretrained weights."""
    installed = versions.installed()
    yield Finding(True, ", ".join(f"{name} {version}" for name, version in installed.items()))
    if "ray" not in installed:
        yield Finding(None, "Ray is not installed, so training has one worker and no --slurm.")
    yield from _check_gpus()
    try:
        yield Finding(True, f"{backbone} is in {pretrained.fetch(backbone, download=False)}.")
    except UserError:
        yield Finding(
            None,
            f"{backbone} is not cached here. `train grader` and `assess` fetch it where they are "
            "typed, so HF_HOME must be on shared storage.",
        )


def _check_gpus() -> Iterator[Finding]:
    import torch

    from hpc_retina.training.gpus import GpuUnusable, require_working, usable_gpus

    try:
        if not (count := usable_gpus()):
            yield Finding(None, "There is no GPU: use --preset cpu.")
        for index in range(count):
            require_working(torch.device("cuda", index))
            yield Finding(True, f"GPU {index}, {torch.cuda.get_device_name(index)}, computes.")
    except GpuUnusable as error:
        yield Finding(False, str(error).splitlines()[0])


def check_storage(folder: Path) -> Finding:
    """Starting an attempt needs hard links, and writing any file needs renames."""
    probe = folder / f".probe-{socket.gethostname()}-{os.getpid()}"
    try:
        write_text(probe, "", exclusive=True)
        write_text(probe, "")
        probe.unlink()
    except OSError as error:
        return Finding(False, f"{folder} cannot hold results: {error.strerror}.")
    return Finding(True, f"{format_bytes(shutil.disk_usage(folder).free)} are free for results.")


def probe_node(folder: Path, profile: Profile, backbone: str, submitter: dict[str, str]) -> None:
    """One task of `doctor`'s job. `submitter` has the versions on the login node."""
    names, rank = os.environ[NODES].split(), int(os.environ["SLURM_PROCID"])
    findings = [check_storage(folder), *check_machine(backbone)]
    if changes := versions.differences(submitter, versions.installed()):
        text = f"The job's Python differs from the one that submits: {changes}."
        findings.append(Finding(None, text))
    if profile.scratch:
        place = Path(os.path.expandvars(profile.scratch))
        writable = os.access(place, os.W_OK)
        room = f"has {format_bytes(shutil.disk_usage(place).free)} free" if writable else ""
        findings.append(Finding(writable, f"Scratch {place} {room or 'cannot be written to'}."))
    if len(names) > 1:
        on_gpu = bool(profile.gpus) and all(finding.good is not False for finding in findings)
        findings.append(_check_all_reduce(folder / "private" / "store", names, rank, on_gpu))
    content: list[Any] = [[finding.good, finding.text] for finding in findings]
    write_json(folder / f"{rank}.findings", {"node": names[rank], "findings": content})


def _check_all_reduce(store: Path, names: list[str], rank: int, on_gpu: bool) -> Finding:
    """Average a tensor over the nodes, in the way that training averages its gradients."""
    import torch

    from hpc_retina.training.distributed import DistributedContext, process_group

    distributed = DistributedContext(torch.device("cuda:0" if on_gpu else "cpu"), rank, len(names))
    peers = ", ".join(name for name in names if name != names[rank])
    what = f"An all-reduce with {peers} over {'NCCL' if on_gpu else 'gloo'}"
    try:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", network_interface(own_address(names, rank)))
        with process_group(distributed, store, on_gpu, _ALL_REDUCE_TIMEOUT):
            values = torch.full([_ALL_REDUCE_VALUES], float(rank), device=distributed.device)
            for _ in range(2):  # the first one also makes the connections
                start = time.perf_counter()
                distributed.all_reduce_mean([values], len(names))
                mean = values.mean().item()
            speed = format_bytes(values.nbytes / (time.perf_counter() - start))
    except (UserError, OSError, RuntimeError) as error:
        return Finding(False, f"{what} fails: {describe(error).splitlines()[0]}")
    if abs(mean - (len(names) - 1) / 2) > 1e-3:
        return Finding(False, f"{what} gives wrong values.")
    return Finding(True, f"{what} works, at {speed} a second.")
