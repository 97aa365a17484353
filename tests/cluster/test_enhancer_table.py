"""The script that makes a paper's tables, on the real test cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from cluster_support import AWKWARD, cli, empty_queue, partition_down, slurm
from support import ROOT, compile_latex, wait_for

from hpc_retina.cli.demo import write_phantoms

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures(empty_queue.__name__)]

ONE_JOB_A_NODE = ["cpu", "--cpus", 1, "--memory", "9G"]  # more would overload a small machine
TINY = "--images 4 --batch-size 2 --widths 4 8 --depth 1 --critic-widths 4 8 --validations 1"


@pytest.mark.parametrize(
    ("methods", "seeds", "graders"),
    [
        (["ours", "cyclegan"], ["0"], []),
        pytest.param(
            ["ours", "ote-gan", "ott-gan", "cyclegan"],
            ["0", "1"],
            ["quality"],
            marks=pytest.mark.drill,
        ),
    ],
    ids=["small", "whole"],
)
def test_the_table_script_ends_in_tables_that_compile(methods, seeds, graders, tmp_path):
    labels, out = write_phantoms(tmp_path / "photos", 70), tmp_path / AWKWARD
    env = {"METHODS": " ".join(methods), "SEEDS": " ".join(seeds), "GRADERS": " ".join(graders)}
    env |= {"SIZE": "32", "TASKS": "1", "TRAIN_FLAGS": TINY}
    env |= {"GRADER_FLAGS": "--preset smoke --images 64"}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    words = [ROOT / "slurm/enhancer_table.sh", labels.parent, labels, out, *ONE_JOB_A_NODE]
    with partition_down():
        answer = subprocess.run(list(map(str, words)), env=os.environ | env, capture_output=True)
        assert not answer.returncode, answer.stderr
        trainings = len(methods) * len(seeds) + len(graders)
        assert len(slurm("squeue", "-rh").splitlines()) == trainings + 4 * 2  # four are arrays
    wait_for(lambda: not slurm("squeue", "-h"), 900)
    on_real = "converted_ratio" if graders else "new_red_spots"
    for name, measure in (("table-degraded", "psnr"), ("table-real", on_real)):
        assert (out / name / "table.csv").exists(), cli("status", out)
        table = pd.read_csv(out / name / "table.csv").set_index(["measure", "name"]).loc[measure]
        assert list(table.index[-len(methods) :]) == methods
        assert set(table["sd_over"][methods]) == {len(seeds)}
        assert set(table["baseline"]) == {"CLAHE"}
        assert table["difference"][methods].notna().all()
        compile_latex(out / name / "table.tex", tmp_path)
