import numpy as np
import pandas as pd
from support import json_of, skipped_of, table_of

from hpc_retina import ingest, open_set
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.enhancement.preservation import Lesions, vessel_auroc


def test_camera_originals_are_cropped_to_their_circle_and_masks_are_not_stored(real_data, tmp_path):
    out = ingest(real_data / "originals", size=64, out=tmp_path)
    assert (len(table_of(out)), len(skipped_of(out))) == (15, 4)
    assert all("mask" in reason for reason in skipped_of(out).values())
    assert table_of(out)["circle_found"].all()
    assert all(0.6 < item["mask"].float().mean() < 0.8 for item in open_set(out))


def test_eyeq_photographs_all_get_their_labels(real_data, tmp_path):
    labels = sorted(real_data.glob("eyepacs/labels/Label_EyeQ_*.csv"))
    out = ingest(real_data / "eyepacs_200px", labels=labels, size=32, out=tmp_path)
    assert table_of(out)["quality"].value_counts().to_dict() == {0: 1000, 1: 600, 2: 1000}
    assert json_of(out / "set.json")["splits"] == {"train": 1824, "val": 395, "test": 381}


def test_drive_masks_lie_on_the_vessels(real_data, tmp_path):
    drive = ImageSet(ingest(real_data / "drive", dataset="drive", out=tmp_path))
    assert (drive.table["split"] == "test").sum() == 20
    assert drive.table[["has_vessels", "has_second_vessels"]].sum().tolist() == [40, 20]
    for at in range(0, 40, 8):
        (area,) = vessel_auroc([drive.image(at)], drive.annotation("vessels", at), drive.mask(at))
        assert area > 0.85


def test_idrid_has_its_grades_masks_and_known_duplicates(real_data, tmp_path):
    idrid = ImageSet(ingest(real_data / "idrid", dataset="idrid", out=tmp_path))
    table = idrid.table
    assert np.bincount(table["dr_grade"] + 1).tolist() == [54, 133, 20, 128, 68, 46]
    assert table[["has_haemorrhages", "has_soft_exudates"]].sum().tolist() == [54, 54]
    assert sum(idrid.annotation("soft_exudates", at).any() for at in range(54)) == 26
    for kind, sign in (("hard_exudates", 1), ("haemorrhages", -1)):
        lesions = Lesions(idrid.annotation(kind, 0), idrid.mask(0))
        assert sign * lesions.contrast(idrid.image(0)) > 3
    pairs = dict(pd.read_csv(tmp_path / "duplicates.csv")[["id", "duplicate_of"]].to_numpy())
    for one, other in (("021", "391"), ("045", "333"), ("079", "279")):
        assert pairs[f"IDRiD_{other}"] == pairs.get(f"IDRiD_{one}", f"IDRiD_{one}")
