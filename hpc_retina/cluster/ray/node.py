"""One node of a private Ray cluster: started as a child process, and ended with it."""

import math
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

import psutil

from hpc_retina.cluster.processes import Resources, child, thread_limits
from hpc_retina.cluster.staging import COPIES
from hpc_retina.config.profiles import GPUS_VARIABLE
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import has_appeared, write_text

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 600
START_TRIES = 3
SLOT = "worker_slot"
"""A Ray resource that places the same number of workers on each node, to within one."""

_LOG_TAIL_BYTES = 16_384
_OBJECT_STORE_BYTES = 100 * 2**20  # data comes from shards and gradients go through torch

_ENVIRONMENT = {
    # Nothing may leave the job: no usage report, no report that reports are off, and no socket
    # opened towards a public address to learn this node's own.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Ray would judge memory by the whole node, and kill workers for another job's use.
    "RAY_memory_monitor_refresh_ms": "0",
    # And it would start an idle Python for each core, and run the workers at low priority.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it prints each line twice
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",  # needs the dashboard
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(START_TIMEOUT_S),
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # every worker would poll the shared folder each second
    GPUS_VARIABLE: "",  # Ray shows a trial only its own GPUs
}


@dataclass(frozen=True)
class Node:
    """One node's part in a job's Ray cluster, and the files through which the nodes talk."""

    rendezvous: Path
    """A shared folder for this start of this job, which only its owner can enter."""
    logs: Path
    resources: Resources
    workers: int
    """Over all nodes."""
    rank: int = 0
    count: int = 1
    address: str = LOOPBACK
    copies: Path | None = None
    """Where this node has its own copies of the input sets."""
    home: str = field(default_factory=lambda: str(Path.home()))
    """The user's home folder. Ray's own processes are given another."""

    @property
    def head_file(self) -> Path:
        """Appears once the head can be joined."""
        return self.rendezvous / "head"

    @property
    def joined_file(self) -> Path:
        """Appears once every node has joined."""
        return self.rendezvous / "joined"

    @property
    def over_file(self) -> Path:
        """Appears when the head node has finished, so that other nodes stop waiting to join it."""
        return self.rendezvous / "over"

    @property
    def stop_file(self) -> Path:
        """Tells the workers to save a checkpoint and return."""
        return self.rendezvous / "stop"

    @property
    def outcome_file(self) -> Path:
        """Holds the job's `Outcome`, once it has one."""
        return self.rendezvous / "outcome"

    @property
    def max_workers(self) -> int:
        """The most workers on any one node."""
        return math.ceil(self.workers / self.count)

    @property
    def slots(self) -> int:
        return len(range(self.rank, self.workers, self.count))

    @property
    def workers_per_gpu(self) -> int:
        gpus = len(self.resources.gpus)
        return math.ceil(self.max_workers / gpus) if gpus else 0

    def worker_needs(self) -> dict[str, float]:
        """One worker's share of a node, as Ray counts it."""
        cpus, sharing = self.resources.cpus / self.max_workers, self.workers_per_gpu
        return {
            SLOT: 1,
            "CPU": math.floor(cpus) or math.floor(cpus * 100) / 100,
            "GPU": math.floor(100 / sharing) / 100 if sharing else 0,
        }


def own_address(node_names: Sequence[str], rank: int) -> str:
    """The address by which the job's other nodes reach this one."""
    if len(node_names) == 1:
        return LOOPBACK
    # A node's own name often resolves to loopback. Connecting a UDP socket sends nothing.
    peer = node_names[0 if rank else 1]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((peer, 9))
        except OSError as error:
            raise UserError(
                f"{node_names[rank]} cannot find the node {peer}: {error}.\n"
                "Training on several nodes needs their Slurm names to resolve. Use --nodes 1."
            ) from None
        address: str = probe.getsockname()[0]
    return address


@contextmanager
def running(
    node: Node, driver: Callable[[], None] | None = None, output: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run the head, which calls `driver` once every node has joined, or else join the head."""
    token = node.rendezvous / "token"
    if driver:
        write_text(token, secrets.token_hex(32))
        token.chmod(0o600)
        with socket.create_server((node.address, 0)) as free:
            head = f"{node.address}:{free.getsockname()[1]}"
    else:
        head = node.head_file.read_text()
    # Not $TMPDIR: Ray's sockets live here, and a socket's path is limited to 107 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="hpc-retina-", dir="/tmp"))
    # Ray probes the clouds' metadata addresses unless it finds this file in its home.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    env = {
        "GLOO_SOCKET_IFNAME": network_interface(node.address),
        **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        **_ENVIRONMENT,
        **thread_limits(node.resources.cpus // node.max_workers),
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ADDRESS": head,
        "RAY_AUTH_TOKEN_PATH": str(token),
        COPIES: str(node.copies or ""),
    }
    if node.count == 1:
        env |= dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), network_interface(LOOPBACK)
        )
    role = (
        partial(_start_head, node, scratch, driver)
        if driver
        else partial(_join_head, node, head, scratch)
    )
    with child(role, env, output, [scratch, *filter(None, [node.copies])]) as process:
        yield process
        reported = node.outcome_file.read_text() if has_appeared(node.outcome_file) else None
        if reported == "lost" or (process.poll() is not None and not reported):
            _keep_logs(scratch, node)


def _keep_logs(scratch: Path, node: Node) -> None:
    """Save the end of each of Ray's own logs, which are in a folder that is about to be removed."""
    kept = node.logs / f"ray-node{node.rank}.log"
    with suppress(OSError), kept.open("ab") as file:
        for log in sorted(scratch.glob("session_2*/logs/*.*")):
            if log.name.startswith(
                ("raylet", "gcs_server", "dashboard_agent", "runtime_env_agent")
            ):
                file.write(f"==> {log} <==\n".encode() + log.read_bytes()[-_LOG_TAIL_BYTES:])
        say(f"Ray failed on {socket.gethostname()}. Its logs are in {kept}.")


def network_interface(address: str) -> str:
    cards = psutil.net_if_addrs()
    return next(name for name in cards if any(link.address == address for link in cards[name]))


def _start_head(node: Node, scratch: Path, driver: Callable[[], None]) -> None:
    import ray
    from ray.job_config import JobConfig

    head = os.environ["RAY_ADDRESS"]
    os.environ["RAY_GCS_SERVER_PORT"] = head.rpartition(":")[2]
    ray.init(
        address="local",
        num_cpus=node.resources.cpus,
        num_gpus=len(node.resources.gpus),
        resources={SLOT: node.slots},
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        # Or Ray puts the current folder first on the workers' sys.path, ahead of the snapshot.
        job_config=JobConfig(_client_job=True),
        _memory=node.resources.memory_bytes,
        _node_ip_address=node.address,
        _temp_dir=str(scratch),
    )
    write_text(node.head_file, head)
    deadline = time.monotonic() + START_TIMEOUT_S
    while len(members := _live_nodes()) < node.count:
        if time.monotonic() > deadline:
            write_text(node.outcome_file, "not started")
            sys.exit(f"Not every node joined Ray within {START_TIMEOUT_S} s.")
        time.sleep(0.2)
    node.joined_file.touch()

    def notice_lost_nodes() -> None:
        """Report a dead node as the job's outcome. Ray Train would wait for it for ever."""
        while members <= _live_nodes():
            time.sleep(2)
        write_text(node.outcome_file, "lost")

    threading.Thread(target=notice_lost_nodes, daemon=True).start()
    driver()


def _live_nodes() -> set[str]:
    import ray

    return {member["NodeID"] for member in ray.nodes() if member["Alive"]}


def _join_head(node: Node, head: str, scratch: Path) -> None:
    from ray._private import ray_constants, services
    from ray.scripts.scripts import start

    # The setting that stops Ray's address probe also forbids joining a cluster, so lift it in
    # this process alone and answer the probe here.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda address=None: node.address
    options = {
        "address": head,
        "node-ip-address": node.address,
        "num-cpus": node.resources.cpus,
        "num-gpus": len(node.resources.gpus),
        "resources": f'{{"{SLOT}": {node.slots}}}',
        "memory": node.resources.memory_bytes,
        "object-store-memory": _OBJECT_STORE_BYTES,
        "temp-dir": scratch,
        # Ray's fixed ports would collide with another job on this node.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
    }
    start.main(["--block", *(f"--{name}={value}" for name, value in options.items())])
