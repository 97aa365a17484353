"""`train --track`: a run's numbers, sent to Weights & Biases or MLflow.

The library runs in a process of its own, which follows the run's metrics file. So it can neither
fail nor stall a training, and it never holds an image or a patient's id.
"""

import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hpc_retina.console import say
from hpc_retina.store.formats import read_versioned, write_versioned
from hpc_retina.store.runs import read_metrics

FOLDER = "tracking"
_POLL_S = 5
_PATIENCE_S = 45
"""How long a training that has ended waits for its last numbers to be sent."""
_PROJECT = "hpc-retina"
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING": "false",
    "WANDB_ERROR_REPORTING": "false",
}

Numbers = Mapping[str, float]


@contextmanager
def tracking(tracker: str, run: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Send the metrics of `run` while the block runs. Of `settings`, only numbers are sent."""
    file = run / FOLDER / f"{tracker}.json"
    state = {"name": f"{_PROJECT}-{secrets.token_hex(4)}", "id": "", "sent": [-1, False]}
    state |= read_versioned(file, "tracking") if file.exists() else {}
    numbers = {name: value for name, value in settings.items() if isinstance(value, int | float)}
    write_versioned(file, "tracking", state | {"settings": numbers})
    log = file.with_suffix(".log")
    say(f"In {tracker}, this run is {state['name']}.")
    with log.open("ab") as output:
        sender = subprocess.Popen(
            [sys.executable, "-m", __name__, tracker, str(run)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | _NO_TELEMETRY,
        )
    try:
        yield
    finally:
        with suppress(subprocess.TimeoutExpired):
            sender.communicate(b"\n", timeout=_PATIENCE_S)
        if sender.returncode != 0:
            sender.kill()
            sender.wait()
            say(f"Not every number reached {tracker}: see {log}. The training is not affected.")


class _WeightsAndBiases:
    """Sends to the project and account that W&B's own environment variables name."""

    def __init__(self, state: Mapping[str, Any], folder: Path) -> None:
        import wandb

        nothing_but_numbers = wandb.Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            disable_job_creation=True,
            host=_PROJECT,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self.id: str = state["name"]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=self.id,
            name=self.id,
            resume="allow",
            config=state["settings"],
            dir=folder,
            settings=nothing_but_numbers,
        )
        self._run.define_metric("*", step_metric="images_seen")

    def send(self, images_seen: int, values: Numbers) -> None:
        self._run.log({"images_seen": images_seen, **values})

    def close(self) -> None:
        self._run.finish()


class _Mlflow:
    """Uses the plain client, since `mlflow.start_run` tags a run with its user and its script."""

    def __init__(self, state: Mapping[str, Any], folder: Path) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        self.id: str = state["id"]
        if self.id:
            client.update_run(self.id, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if not client.get_experiment_by_name(name):
            with suppress(Exception):  # another run may just have made it
                client.create_experiment(name)
        experiment = client.get_experiment_by_name(name)
        assert experiment, f"The experiment {name} could not be made."
        self.id = client.create_run(experiment.experiment_id, run_name=state["name"]).info.run_id
        client.log_batch(self.id, params=[Param(k, str(v)) for k, v in state["settings"].items()])

    def send(self, images_seen: int, values: Numbers) -> None:
        from mlflow.entities import Metric

        now_ms = round(time.time() * 1000)
        metrics = [Metric(name, value, now_ms, images_seen) for name, value in values.items()]
        self._client.log_batch(self.id, metrics)

    def close(self) -> None:
        self._client.set_terminated(self.id)


_SENDERS: dict[str, type[_WeightsAndBiases | _Mlflow]] = {
    "wandb": _WeightsAndBiases,
    "mlflow": _Mlflow,
}


def _follow(tracker: str, run: Path) -> None:
    """Send each new line of the metrics, until the training writes to stdin or dies."""
    ended = threading.Event()

    def wait_for_training() -> None:
        os.read(0, 1)
        ended.set()

    threading.Thread(target=wait_for_training, daemon=True).start()
    file = run / FOLDER / f"{tracker}.json"
    state = read_versioned(file, "tracking")
    sender = _SENDERS[tracker](state, file.parent)
    state["id"] = sender.id
    write_versioned(file, "tracking", state)
    is_last_round = False
    while not is_last_round:
        is_last_round = ended.wait(_POLL_S)
        sent_before = state["sent"]
        try:
            for record in read_metrics(run):
                images_seen = record.pop("images_seen")
                # A resumed run logs its last steps again. In one step, validation comes last.
                place = [images_seen, any(name.startswith("val_") for name in record)]
                if place > state["sent"]:
                    sender.send(images_seen, record)
                    state["sent"] = place
        finally:
            if state["sent"] != sent_before:
                write_versioned(file, "tracking", state)
    sender.close()


if __name__ == "__main__":
    _follow(sys.argv[1], Path(sys.argv[2]))
