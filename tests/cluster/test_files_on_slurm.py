"""`--files` as job arrays on the real test cluster."""

import numpy as np
import pandas as pd
import pytest
from cluster_support import SLURM, empty_queue
from PIL import Image
from support import cli

from hpc_retina.cli.demo import write_phantoms

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures(empty_queue.__name__)]


def test_an_array_segments_the_files_that_a_queued_job_is_still_to_write(tmp_path):
    photographs = write_phantoms(tmp_path / "photos", 3).parent
    enhanced, masks = tmp_path / "enhanced", tmp_path / "masks"
    cli(
        "enhance",
        "builtin:enhancer",
        "--files",
        photographs,
        "--out",
        enhanced,
        *SLURM,
        "--workers",
        1,
    )
    cli(
        "segment",
        "builtin:vessels",
        "--files",
        enhanced,
        "--out",
        masks,
        *SLURM,
        "--workers",
        2,
        "--wait",
    )
    names = sorted(path.name for path in photographs.glob("*.jpg"))
    assert list(pd.read_csv(masks / "images.csv")["source"]) == names
    for name in names:
        mask = Image.open((masks / "vessels" / name).with_suffix(".png"))
        assert mask.size == Image.open(photographs / name).size
        assert set(np.unique(mask)) == {0, 255}
