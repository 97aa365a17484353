"""Time for a B-scan with all its checks, and the published model beside its dense form.

    python benchmarks/oct_speed.py DATA OUT

Uses the first fold of oct_accuracy.py, and trains it if OUT lacks it. Times are CPU time on one
thread.
"""

import math
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from oct_accuracy import DRUSEN_SPACING, duke_folds, quietly, read_mat

from hpc_retina import load_model
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.oct_layers.published import load_published
from hpc_retina.training.devices import keep_freed_memory


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def dense_rows(unary, links):
    """Expected rows (K, M) from (K, R, M) log-potentials, with each T as an R x R matrix."""
    rows = torch.arange(unary.shape[1], dtype=torch.float64)
    expected = torch.empty(unary.shape[::2], dtype=torch.float64)
    for j, u in enumerate(unary.permute(2, 0, 1)):
        intercept, slope, variance = (part[:, j, None, None] for part in links)
        log_t = -((rows - intercept - slope * rows[:, None]) ** 2) / (2 * variance)
        log_t.masked_fill_(rows < rows[:, None], -math.inf)
        forward, back = u.clone(), torch.zeros_like(u)
        for k in range(len(log_t)):
            forward[k + 1] += (forward[k][:, None] + log_t[k]).logsumexp(dim=0)
            back[-k - 2] = (log_t[-k - 1] + u[-k - 1] + back[-k - 1]).logsumexp(dim=1)
        expected[:, j] = (forward + back).softmax(dim=1) @ rows
    return expected


def dense(model, bscan):
    """The paper's inference over all rows, from its own start, and how many passes it took."""
    phi = model.appearance(torch.from_numpy(model.grey(bscan))).double()
    inference, rows = model.inference(0, phi.shape[2]), torch.arange(phi.shape[1])[:, None]
    start = phi.clone()
    start[0] -= (rows - inference.mean[0]) ** 2 / (2 * inference.v[0])
    history = [dense_rows(start, inference.links)]
    while len(history) < 3 or (history[-1] - history[-2]).abs().mean() >= 0.05:
        centres = inference.predicted(inference.update_shape(history[-1][None]))[0]
        prior = (rows - centres[:, None]) ** 2 / (2 * inference.s[:, None])
        history.append(dense_rows(phi - prior, inference.links))
    return history[-1].numpy(), len(history)


def per_scan(name, model, bscans, **spacing):
    model.segment(bscans[0], **spacing)  # factors the prior, once for a whole job
    _, seconds = timed(lambda: model.segment(bscans, **spacing))
    print(f"{name}: {seconds / len(bscans):.3f} s for each {bscans.shape[1:]} B-scan", flush=True)


@torch.no_grad()
def beside_dense(model, circle):
    (rows, passes), seconds = timed(dense, model, circle.bscans[0])
    gap = np.nanmean(np.abs(model.segment(circle).boundaries[0, :, ::2] - rows))
    print(f"Dense: {seconds:.0f} s for {passes} passes; the lines differ by {gap:.3f} px")


def main(data, out):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    keep_freed_memory()  # as `segment` does
    bscans, _ = read_mat(data / "bonn_drusen" / "volume.mat")
    for preset in ("rathke", "cpu"):
        _, _, run, _ = next(duke_folds(data, out, preset))
        per_scan(preset, load_model(run), bscans, **DRUSEN_SPACING)
    folder = data / "rathke_circular"
    circles = VolumeSet(quietly("ingest", folder, dataset="rathke-circular", out=out / "circle"))
    published = load_published(folder / "model2D.mat")
    per_scan("model2D.mat", published, circles.volume(0).bscans.repeat(5, axis=0))
    beside_dense(published, circles.volume(0))


if __name__ == "__main__":
    main(*(Path(word).absolute() for word in sys.argv[1:3]))
