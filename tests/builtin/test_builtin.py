import numpy as np
import pytest
from skimage import data as samples
from support import json_of, write_files

import hpc_retina
from hpc_retina import UserError, builtin
from hpc_retina.builtin.package import package
from hpc_retina.metrics.segmentation import as_mask, dice
from hpc_retina.store.resampling import resize_mask, resize_photograph
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet


@pytest.fixture(scope="module")
def retina():
    """scikit-image's photograph of a healthy left eye, at 512 px, with its field of view."""
    image = samples.retina()
    field = np.hypot(*(np.indices(image.shape[:2]) - len(image) / 2)) < 0.485 * len(image)
    return resize_photograph(image, field, 512)[None], resize_mask(field, 512)[None]


@pytest.mark.parametrize("name", builtin.names())
def test_each_model_loads_and_knows_its_photographs_but_no_patient_id(name):
    run = Run(builtin.locate(name))
    assert not hpc_retina.load_model(name).training
    assert run.seen.fingerprints
    assert not (run.seen.patients or run.seen.cohorts or run.seen.others)
    assert "CC BY 4.0" in (run.path / builtin.CARD).read_text()
    assert builtin.display_name(run.path) == name


def test_the_models_take_ten_megabytes_or_less():
    assert sum(file.stat().st_size for file in builtin.FOLDER.rglob("*")) <= 10**7


def test_a_name_may_have_any_letter_case_and_a_wrong_one_gets_a_hint():
    assert builtin.locate("Builtin:Vessels") == builtin.locate("builtin:vessels")
    with pytest.raises(UserError, match=r"no built-in model builtin:vessel\. .*builtin:vessels"):
        hpc_retina.segment("builtin:vessel", data="set", out="out")


def test_a_packaged_run_is_the_same_model_without_its_patients(trained, tmp_path):
    package(trained("segmenter"), tmp_path)
    packaged, original = Run(tmp_path), Run(trained("segmenter"))
    assert packaged.identity == original.identity
    assert packaged.seen.fingerprints == original.seen.fingerprints
    assert "phantom0" not in str(json_of(tmp_path / "patient_data/seen.json"))


def test_the_vessels_of_a_real_eye_survive_a_turn_and_a_dark_exposure(retina):
    model, (image, field) = hpc_retina.load_model("builtin:vessels"), retina
    vessels = as_mask(model.predict(image, field)["vessels"])
    assert 0.08 < vessels[field].mean() < 0.2
    turned = model.predict(np.rot90(image // 2, axes=(1, 2)), np.rot90(field, axes=(1, 2)))
    assert dice(np.rot90(as_mask(turned["vessels"]), -1, axes=(1, 2)), vessels) > 0.88


def test_scores_leave_out_a_training_photograph_under_another_name(real_data, tmp_path):
    sources = {"a.jpg": "hrf/images/01_h.jpg", "b.tif": "originals/21_training.tif"}
    files = {name: (real_data / source).read_bytes() for name, source in sources.items()}
    data = hpc_retina.ingest(write_files(tmp_path / "in", files), size=256, out=tmp_path / "set")
    segmented = hpc_retina.segment("builtin:vessels", data=data, out=tmp_path / "out")
    assert ImageSet(segmented).table["seen_by_segmenter"].tolist() == [True, False]
