#!/usr/bin/env python3
"""Run a command on the login host of a throwaway two-node Slurm cluster.

    sudo python3 slurm/throwaway_cluster.py [--user] [--accounting] COMMAND...

The three hosts are network namespaces with no route out, and nothing under /etc is changed. When
the command ends, so does everything in them. It needs Linux, root, and Debian's packages
slurmctld, slurmd, slurm-client, munge and iproute2; with --accounting, slurmdbd and mariadb-server.

Each node offers 8 CPUs and 16 GB, whatever the machine has. Jobs in the partition `priority`
preempt those in the default one, `batch`. $SMALL_DISK names a shared disk of 24 MB.

To cause faults, COMMAND can ask the cluster's administrator for three things:

    python3 slurm/throwaway_cluster.py --admin crash NODE          kill all on it, and boot it
    python3 slurm/throwaway_cluster.py --admin configure [LINE]    slurm.conf, with LINE added
    python3 slurm/throwaway_cluster.py --admin scontrol WORD...    (or sacctmgr)
"""

import argparse
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

NAME = "throwaway"
USER, USER_ID = "researcher", 61213
LOGIN, NODES = "login", ("node1", "node2")
ADDRESSES = {host: f"10.213.0.{n}" for n, host in enumerate((LOGIN, *NODES), 1)}
NAME_FILES = {
    "hosts": "".join(
        f"{ip} {host}\n" for host, ip in {"localhost": "127.0.0.1", **ADDRESSES}.items()
    ),
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "resolv.conf": "",
}


def slurm_conf(home: Path, accounting: bool) -> str:
    options = {
        "ClusterName": NAME,
        "SlurmctldHost": LOGIN,
        "SlurmUser": "root",
        # A requeued job waits for its credential to expire, which by default takes two minutes.
        "AuthInfo": f"socket={home}/munge,cred_expire=10",
        "StateSaveLocation": home,
        "SlurmdSpoolDir": home / "%n",
        "SlurmctldPidFile": home / "controller.pid",
        "SlurmdPidFile": home / "%n.pid",
        # The harsher kind of site: a signal reaches every descendant of a task.
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "DefMemPerCPU": 1000,
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,bf_interval=1,batch_sched_delay=0",
        "MaxArraySize": 8,
        "MailProg": "/bin/true",
        "ReturnToService": 2,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        # By default, srun then kills a job's other tasks this many seconds after its first ends.
        "WaitTime": 1,
    }
    if accounting:
        options |= {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": LOGIN,
            "AccountingStoragePass": home / "munge",
            "AccountingStorageEnforce": "limits",
        }
    lines = [f"{key}={value}" for key, value in options.items()]
    lines += [f"NodeName={node} CPUs=8 RealMemory=16000" for node in NODES]
    lines += [
        "PartitionName=batch Nodes=ALL Default=YES PriorityTier=1",
        "PartitionName=priority Nodes=ALL PriorityTier=2 PreemptMode=OFF",
    ]
    return "\n".join(lines) + "\n"


def slurmdbd_conf(home: Path) -> str:
    options = {
        "AuthInfo": f"socket={home}/munge",
        "DbdHost": LOGIN,
        "SlurmUser": "root",
        "PidFile": home / "slurmdbd.pid",
        "LogFile": home / "slurmdbd.log",
        "StorageType": "accounting_storage/mysql",
        "StorageHost": "127.0.0.1",
        "StorageUser": "root",
    }
    return "".join(f"{key}={value}\n" for key, value in options.items())


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def kill_all_in(space: str) -> None:
    for _ in range(20):
        if not (pids := ip("netns", "pids", space).split()):
            break
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), number)
        time.sleep(0.1)


@contextmanager
def namespace(name: str) -> Iterator[None]:
    ip("netns", "add", name)
    try:
        yield
    finally:
        kill_all_in(name)
        ip("netns", "delete", name)


@contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "small", folder], check=True)
    os.environ["SMALL_DISK"] = str(folder)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def mounts_for_user(home: Path) -> list[list[str]]:
    """Commands that show the user this Python and this folder, although they may lie in /root.

    They act in a host's own mount namespace. The rest of a closed folder stays out of sight.
    """
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path.cwd())}
    set_aside, covers, put_back = [], {}, []
    for number, path in enumerate(sorted(needed)):
        if closed := [folder for folder in path.parents if not folder.stat().st_mode & 0o001]:
            aside = str(home / f"aside{number}")
            set_aside.append(["mount", "--mkdir", "--bind", str(path), aside])
            covers[closed[-1]] = ["mount", "-t", "tmpfs", "-o", "mode=755", "none", str(closed[-1])]
            put_back.append(["mount", "--mkdir", "--move", aside, str(path)])
    return [*set_aside, *covers.values(), *put_back]


class Cluster:
    """The three hosts and their daemons. All their files are in `home`."""

    def __init__(self, home: Path, user: bool, accounting: bool) -> None:
        self.home, self.user, self.accounting = home, user, accounting
        self.spaces = {host: f"{home.name}-{host}" for host in ADDRESSES}
        entry = f"{USER}:x:{USER_ID}:"
        self.etc = NAME_FILES | {
            "passwd": Path("/etc/passwd").read_text() + f"{entry}{USER_ID}::/:/bin/bash\n",
            "group": Path("/etc/group").read_text() + f"{entry}\n",
        }

    def wire(self) -> None:
        login = self.spaces[LOGIN]
        ip("-n", login, "link", "add", "lan", "type", "bridge")
        for node in NODES:
            far_end = ("peer", "name", "lan", "netns", self.spaces[node])
            ip("-n", login, "link", "add", node, "type", "veth", *far_end)
            ip("-n", login, "link", "set", node, "master", "lan", "up")
        for host, space in self.spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[host]}/24", "dev", "lan")
            for link in ("lo", "lan"):
                ip("-n", space, "link", "set", link, "up")

    def on(self, host: str, *command: str) -> list[str]:
        """`command` as `host` would run it. `ip netns exec` would hide the cgroups from slurmd."""
        steps = [["hostname", host]]
        steps += [["mount", "--bind", f"{self.home}/{name}", f"/etc/{name}"] for name in self.etc]
        steps += mounts_for_user(self.home) if self.user else []
        script = " && ".join([*map(shlex.join, steps), 'exec "$@"'])
        enter = ["nsenter", f"--net=/run/netns/{self.spaces[host]}", "unshare", "--mount", "--uts"]
        return [*enter, "sh", "-c", script, "sh", *command]

    def run(self, *command: str) -> None:
        """As root on the login host."""
        subprocess.run(self.on(LOGIN, *command), check=True, stdout=subprocess.DEVNULL)

    def wait_for(self, *command: str, lines: int = 1) -> None:
        """Repeat `command` until it succeeds and prints that many lines."""
        deadline = time.monotonic() + 120
        while True:
            answer = subprocess.run(self.on(LOGIN, *command), capture_output=True)
            if not answer.returncode and answer.stdout.count(b"\n") >= lines:
                return
            if time.monotonic() > deadline:
                logs = "".join(log.read_text() for log in self.home.glob("*.log"))
                sys.exit(f"{logs}The cluster did not come up.")
            time.sleep(0.3)

    def start(self) -> None:
        home = self.home
        files = {
            "slurm.conf": slurm_conf(home, self.accounting),
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            **self.etc,
        }
        for name, text in files.items():
            (home / name).write_text(text)
        (home / "key").touch(0o600)
        (home / "key").write_bytes(secrets.token_bytes(64))
        places = [f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "log", "seed")]
        self.run("munged", "-f", f"--socket={home}/munge", *places)
        if self.accounting:
            self.start_accounting()
        self.run("slurmctld", "-L", f"{home}/controller.log")
        for node in NODES:
            (home / node).mkdir()
            self.boot(node)
        self.wait_for("sinfo", "-h", "--Node", "-p", "batch", "--states=idle", lines=len(NODES))

    def start_accounting(self) -> None:
        home = self.home
        (home / "slurmdbd.conf").touch(0o600)
        (home / "slurmdbd.conf").write_text(slurmdbd_conf(home))
        database = ["--no-defaults", f"--datadir={home}/database", "--user=root"]
        self.run("mariadb-install-db", *database, "--auth-root-authentication-method=normal")
        places = [f"--socket={home}/database/socket", f"--log-error={home}/database.log"]
        self.run("setsid", "--fork", "mariadbd", *database, *places, "--bind-address=127.0.0.1")
        self.wait_for("mariadb-admin", "--no-defaults", "--host=127.0.0.1", "ping")
        self.run("slurmdbd")
        self.wait_for("sacctmgr", "show", "cluster")
        self.run("sacctmgr", "-i", "add", "cluster", NAME)
        self.run("sacctmgr", "-i", "add", "account", "retina")
        self.run("sacctmgr", "-i", "add", "user", USER, "account=retina")

    def boot(self, node: str) -> None:
        env = {name: os.environ[name] for name in ("PATH", "SLURM_CONF")}
        command = self.on(node, "slurmd", "-L", f"{self.home}/{node}.log")
        subprocess.run(command, env=env, check=True)

    def crash(self, node: str) -> None:
        kill_all_in(self.spaces[node])
        # The controller would notice by itself, but only after five minutes.
        update = ["scontrol", "update", f"NodeName={node}"]
        self.run(*update, "State=DOWN", "Reason=crashed")
        self.run(*update, "State=RESUME")
        self.boot(node)

    def administer(self, verb: str, *words: str) -> None:
        if verb == "crash":
            self.crash(*words)
        elif verb == "configure":
            text = slurm_conf(self.home, self.accounting) + "".join(f"{line}\n" for line in words)
            (self.home / "slurm.conf").write_text(text)
            self.run("scontrol", "reconfigure")
        elif verb in ("scontrol", "sacctmgr"):
            self.run(verb, *words)
        else:
            raise ValueError(f"There is no request {verb}.")

    def serve(self, listener: Listener) -> None:
        """Answer each `--admin` request with its error, or with nothing."""
        with suppress(OSError):  # until the listener is closed
            while True:
                with listener.accept() as connection:
                    try:
                        self.administer(*connection.recv_bytes().decode().split("\0"))
                        connection.send_bytes(b"")
                    except (subprocess.CalledProcessError, ValueError) as error:
                        connection.send_bytes(str(error).encode())

    def as_user(self, command: list[str]) -> list[str]:
        (home := self.home / USER).mkdir(0o700)
        for path in (home, self.home / "admin"):
            os.chown(path, USER_ID, USER_ID)
        account = [f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups"]
        names = [f"HOME={home}", f"USER={USER}", f"LOGNAME={USER}"]
        return ["setpriv", *account, "env", *names, *command]


def ask_administrator(words: list[str]) -> str | None:
    with Client(str(Path(os.environ["SLURM_CONF"]).with_name("admin"))) as connection:
        connection.send_bytes("\0".join(words).encode())
        return connection.recv_bytes().decode() or None


def main() -> int | str | None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--user", action="store_true", help="run COMMAND as an ordinary user")
    parser.add_argument("--accounting", action="store_true", help="run slurmdbd, with limits")
    parser.add_argument("--admin", action="store_true", help="COMMAND is a request, from inside")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.admin:
        return ask_administrator(options.command)
    if not options.command or os.geteuid():
        return __doc__
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        home.chmod(0o711 if options.user else 0o700)
        os.environ["SLURM_CONF"] = str(home / "slurm.conf")
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        cluster = Cluster(home, options.user, options.accounting)
        stack.enter_context(small_disk(home / "small"))
        for space in cluster.spaces.values():
            stack.enter_context(namespace(space))
        cluster.wire()
        cluster.start()
        listener = stack.enter_context(Listener(str(home / "admin")))
        (home / "admin").chmod(0o600)
        threading.Thread(target=cluster.serve, args=[listener], daemon=True).start()
        command = cluster.as_user(options.command) if options.user else options.command
        return subprocess.run(cluster.on(LOGIN, *command)).returncode


if __name__ == "__main__":
    sys.exit(main())
