"""What a run writes for people as it trains: metrics, TensorBoard events and sample grids."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter

from hpc_retina.store.atomic import check_may_write, write_text
from hpc_retina.store.pictures import thumbnail, write_grid
from hpc_retina.store.runs import METRICS, SAMPLES, read_metrics

_SAMPLE_PX = 256


class MetricLogger:
    """Writes metrics and samples. It first removes those from after the checkpoint resumed from."""

    def __init__(self, run: Path, images_seen: int) -> None:
        self._run = run
        records = [record for record in read_metrics(run) if record["images_seen"] <= images_seen]
        write_text(run / METRICS, "".join(json.dumps(record) + "\n" for record in records))
        for grid in (run / SAMPLES).glob("[0-9]" * 12 + ".png"):
            if int(grid.stem) > images_seen:
                grid.unlink()
        self._events = SummaryWriter(str(run), purge_step=images_seen + 1, flush_secs=30)

    def log(self, images_seen: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        check_may_write(self._run)
        with (self._run / METRICS).open("a") as file:
            file.write(json.dumps({"images_seen": images_seen, **finite}) + "\n")
        for name, value in finite.items():
            self._events.add_scalar(name, value, images_seen)

    def show(self, images_seen: int, pictures: np.ndarray) -> None:
        small = [thumbnail(picture, _SAMPLE_PX) for picture in pictures]
        write_grid(self._run / SAMPLES / f"{images_seen:012}.png", small)

    def close(self) -> None:
        self._events.close()
