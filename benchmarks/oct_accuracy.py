"""Boundary error on real scans, through `ingest`, `train layers` and `segment`.

    python benchmarks/oct_accuracy.py DATA OUT published
    python benchmarks/oct_accuracy.py DATA OUT duke|healthy|drusen rathke|cpu [SUBJECT...]
    python benchmarks/oct_accuracy.py DATA OUT mgu rathke|cpu

DATA holds rathke_circular/, duke_dme/, healthy/, bonn_drusen/ and mgu_peripapillary/. `healthy` and
`drusen` apply the models of Duke's folds, and subjects such as Subject_04 choose some of the folds.
OUT keeps the sets and runs, so a repeat only scores. Times are this process's CPU time: set
OMP_NUM_THREADS=1.
"""

import contextlib
import io
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat

import hpc_retina
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.oct_layers.quality_control import INTERVAL_SIGMAS

DUKE_COLUMNS = np.s_[134:634:4]  # every fourth of the central 500
DRUSEN_SPACING = {"axial_um": 3.872, "lateral_um": 11.182, "between_scans_um": 119.3}
FLAT_PX, DRUSEN_PX = 5, 10  # the height of the expert's RPE above BM


def quietly(command, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return getattr(hpc_retina, command)(*arguments, workers=1, **options)


def trained(data, preset, out):
    """The run, and the CPU seconds that it took when it was trained."""
    record, start = out.with_suffix(".seconds"), time.process_time()
    quietly("train", "layers", data=data, preset=preset, out=out)
    if not record.exists():
        record.write_text(f"{time.process_time() - start:.0f}")
    return out, int(record.read_text())


def compared(found, truth, columns=np.s_[:]):
    """A row for each labelled point of one volume. Its error is NaN where it is not seen."""
    scan, boundary, _ = np.indices(truth.shape)[..., columns]
    points = {
        "scan": scan,
        "boundary": boundary,
        "error": np.abs(found.boundaries - truth)[..., columns],
        "uncertainty": found.uncertainty[..., columns],
        "flagged": found.flagged[scan],
    }
    labelled = np.isfinite(truth[..., columns])
    return pd.DataFrame({name: part[labelled] for name, part in points.items()}).assign(id=found.id)


def segmented(run, data, out, columns=np.s_[:], **options):
    """The points of a set, against its first grader."""
    found = VolumeSet(quietly("segment", run, data=data, out=out, **options))
    source = VolumeSet(data)
    places = dict(zip(source.table["id"], source.table.index, strict=True))
    points = []
    for volume in map(found.volume, found.table.index):
        truth = source.volume(places[volume.id], bscans=False)
        assert not volume.row["seen_by_model"] and volume.boundary_names == truth.boundary_names
        points.append(compared(volume, truth.boundaries, columns))
    return pd.concat(points)


def report(name, points):
    seen = points.dropna()
    each = " ".join(f"{error:.2f}" for error in seen.groupby("boundary")["error"].mean())
    within = (seen["error"] <= INTERVAL_SIGMAS * seen["uncertainty"]).mean()
    scans = points.groupby(["id", "scan"]).agg({"error": "mean", "flagged": "first"})
    print(
        f"{name}: {seen['error'].mean():.3f} px ({each}), {1 - len(seen) / len(points):.1%} not "
        f"seen, {within:.1%} within the interval, {scans['flagged'].sum()} of {len(scans)} "
        f"flagged, worst other scan {scans['error'][~scans['flagged']].max():.1f} px",
        flush=True,
    )


def published(data, out):
    folder = data / "rathke_circular"
    scans = quietly("ingest", folder, dataset="rathke-circular", out=out / "circle")
    report("model2D.mat", segmented(folder / "model2D.mat", scans, out / "circle-layers"))


def duke_folds(data, out, preset, *subjects):
    """Each fold's name, set, run and seconds of training.

    Each subject is the test set once. The next one validates and the other five train.
    """
    files = sorted((data / "duke_dme").glob("Subject_*.mat"))
    for index, file in enumerate(files):
        if subjects and file.stem not in subjects:
            continue
        roles = np.roll(["test", "val", *["train"] * (len(files) - 2)], index)
        splits = out / f"{file.stem}.csv"
        pd.DataFrame({"file": [f.name for f in files], "split": roles}).to_csv(splits, index=False)
        options = {"dataset": "duke-dme", "labels": splits, "out": out / file.stem}
        scans = quietly("ingest", data / "duke_dme", **options)
        yield file.stem, scans, *trained(scans, preset, out / f"{file.stem}-{preset}")


def duke(data, out, preset, *subjects):
    results, guesses = [], []
    for name, scans, run, seconds in duke_folds(data, out, preset, *subjects):
        layers = out / f"{name}-{preset}-layers"
        results.append(segmented(run, scans, layers, DUKE_COLUMNS, where="split=test"))
        report(f"{name}, trained in {seconds} s", results[-1])
        model, tested = hpc_retina.load_model(run), VolumeSet(scans, {"split": ["test"]})
        volume, frame = tested.volume(tested.table.index[0]), model.frame(model.geometry)
        lines = [model.segment_bscan(bscan, frame).boundaries for bscan in volume.bscans]
        guesses.append(np.abs(lines - volume.boundaries)[..., DUKE_COLUMNS])
    report(f"Duke, {preset}", pd.concat(results))
    print(f"With the best guess where a boundary is not seen: {np.nanmean(guesses):.3f} px")


def read_mat(file):
    """(scans, rows, columns) images and (scans, K, columns) 0-based lines."""
    stored = loadmat(file)
    return np.moveaxis(stored["images"], 2, 0), np.moveaxis(stored["lines"], 2, 0) - 1.0


def healthy(data, out, preset, *subjects):
    eyes = {file.stem: read_mat(file) for file in sorted((data / "healthy").glob("*.mat"))}
    for name, _, run, _ in duke_folds(data, out, preset, *subjects):
        model = hpc_retina.load_model(run)
        points = [
            compared(model.segment(bscans), lines).assign(id=eye)
            for eye, (bscans, lines) in eyes.items()
        ]
        report(f"Healthy eyes, model without {name}", pd.concat(points))


def drusen(data, out, preset, *subjects):
    bscans, lines = read_mat(data / "bonn_drusen" / "volume.mat")
    height = lines[:, 1] - lines[:, 0]
    for name, _, run, _ in duke_folds(data, out, preset, *subjects):
        found = hpc_retina.load_model(run).segment(bscans, **DRUSEN_SPACING)
        error = found.boundaries[:, -1] - lines[:, 1]
        jumps = np.abs(np.diff(found.boundaries[:, 1] - found.boundaries[:, 0], axis=0))
        print(
            f"BM, model without {name}: {np.nanmean(np.abs(error)):.2f} px, "
            f"{np.isnan(error[np.isfinite(height)]).mean():.1%} not seen, "
            f"bias {np.nanmean(error[height >= DRUSEN_PX]):+.2f} px under drusen and "
            f"{np.nanmean(error[height < FLAT_PX]):+.2f} px under flat RPE, "
            f"{found.flagged.sum()} of {len(bscans)} flagged, "
            f"largest jump of the NFL {np.nanmax(jumps):.0f} px",
            flush=True,
        )


def mgu(data, out, preset):
    """The publisher's `eval` subjects are the test set; every sixth of the others validates."""
    folder, splits = data / "mgu_peripapillary", out / "mgu.csv"
    names = sorted(file.name for file in (folder / "img").glob("*.png"))
    roles = [
        "test" if name.startswith("eval") else "train" if index % 6 else "val"
        for index, name in enumerate(names)
    ]
    pd.DataFrame({"file": names, "split": roles}).to_csv(splits, index=False)
    scans = quietly("ingest", folder, dataset="mgu", labels=splits, out=out / "mgu")
    run, seconds = trained(scans, preset, out / f"mgu-{preset}")
    points = segmented(run, scans, out / f"mgu-{preset}-layers", where="split=test")
    report(f"MGU, {preset}, trained in {seconds} s", points)
    print(points.groupby("id").agg({"error": "mean", "flagged": "first"}))


if __name__ == "__main__":
    data, out = (Path(word).absolute() for word in sys.argv[1:3])
    out.mkdir(parents=True, exist_ok=True)
    benchmarks = {
        function.__name__: function for function in (published, duke, healthy, drusen, mgu)
    }
    benchmarks[sys.argv[3]](data, out, *sys.argv[4:])
