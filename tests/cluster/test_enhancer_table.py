"""The script that makes a paper's tables, on the real test cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from cluster_support import AWKWARD, SLURM, cli, empty_queue, partition_down, slurm
from support import ROOT, compile_latex, wait_for

from hpc_retina.cli.demo import write_phantoms

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures(empty_queue.__name__)]

TINY = "--images 4 --batch-size 2 --widths 4 8 --depth 1 --critic-widths 4 8 --validations 1"


def test_the_table_script_ends_in_tables_that_compile(tmp_path):
    labels, out = write_phantoms(tmp_path / "photos", 70), tmp_path / AWKWARD
    env = {"SIZE": "32", "SEEDS": "0 1", "TASKS": "1", "GRADERS": "quality", "TRAIN_FLAGS": TINY}
    env |= {"GRADER_FLAGS": "--preset smoke --images 64"}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    words = [ROOT / "slurm/enhancer_table.sh", labels.parent, labels, out, *SLURM[1:]]
    with partition_down():
        answer = subprocess.run(list(map(str, words)), env=os.environ | env, capture_output=True)
        assert not answer.returncode, answer.stderr
        assert len(slurm("squeue", "-rh").splitlines()) == 4 * 2 + 1 + 4 * 2
    wait_for(lambda: not slurm("squeue", "-h"), 900)
    for name, measure in (("table-degraded", "psnr"), ("table-real", "converted_ratio")):
        assert (out / name / "table.csv").exists(), cli("status", out)
        table = pd.read_csv(out / name / "table.csv").set_index(["measure", "name"]).loc[measure]
        methods = ["ours", "ote-gan", "ott-gan", "cyclegan"]
        assert list(table.index[-4:]) == methods
        assert list(table["sd_over"][[*methods, "CLAHE"]]) == [2, 2, 2, 2, 1]
        assert table["difference"][methods].notna().all()
        compile_latex(out / name / "table.tex", tmp_path)
