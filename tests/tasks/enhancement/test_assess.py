import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage
from support import altered_set, encoded, images_of, json_of, table_of, write_files

from hpc_retina import UserError, assess, degrade, enhance, grade, ingest, open_set
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.enhancement.baselines import flat_field
from hpc_retina.tasks.enhancement.measures import Photograph
from hpc_retina.tasks.enhancement.verdicts import judge_change


@pytest.fixture(scope="module")
def chain(marked, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    poor = degrade(data=marked, out=folder / "poor")
    return marked, poor, enhance(trained("enhancer"), data=poor, out=folder / "enhanced")


def test_fidelity_is_scored_in_the_field_on_unmet_patients(chain, tmp_path):
    clean, poor, enhanced = chain
    metrics = json_of(assess(enhanced, input=poor, reference=clean, out=tmp_path) / "metrics.json")
    test = (table_of(clean)["split"] == "test").to_numpy()
    assert (metrics["images"], metrics["left_out"]) == (test.sum(), (~test).sum())
    masks = np.stack([item["mask"] for item in open_set(clean)])
    for version, path in (("input", poor), ("enhanced", enhanced)):
        squares = ((images_of(path) - images_of(clean)) ** 2).mean(axis=3)
        db = 10 * np.log10(255**2 * masks.sum((1, 2)) / (squares * masks).sum((1, 2)))
        estimate = metrics["measures"]["psnr"][version]
        assert estimate["value"] == pytest.approx(db[test].mean(), abs=1e-3)
        assert estimate["low"] < estimate["value"] < estimate["high"]
    assert {"ms_ssim", "vessel_auroc", "lesions_contrast_of_reference"} < metrics["measures"].keys()
    assert "passthrough_db" not in metrics["measures"]
    assert len(pd.read_csv(tmp_path / "images.csv")) == test.sum()
    assert (tmp_path / "measures.pdf").exists()


def test_graders_give_what_grade_gives_whatever_the_workers(data, trained, tmp_path):
    enhanced = enhance(trained("enhancer"), data=data, out=tmp_path / "enhanced")
    graders = {
        "quality_grader": trained("grader"),
        "dr_grader": trained("grader", target="dr_grade"),
    }
    one, two = (
        json_of(
            assess(enhanced, input=data, workers=n, out=tmp_path / f"{n}", **graders)
            / "metrics.json"
        )
        for n in (1, 2)
    )
    assert one == two
    rejects = "quality=reject split=test"
    grades = grade(graders["quality_grader"], data=enhanced, where=rejects, out=tmp_path / "q")
    converted = pd.read_csv(grades / "grades.csv")["predicted"] == 0
    ratio = one["measures"]["converted_ratio"]
    assert (ratio["images"], ratio["enhanced"]["value"]) == (len(converted), converted.mean())
    assert one["measures"]["graded_good"]["images"] == one["images"]
    assert any("The quality grader's verdict improved for" in line for line in one["summary"])
    assert {"referable_dr_auroc", "healthy_called_diseased"} < one["measures"].keys()
    scores = json_of(grade(graders["dr_grader"], data=data, out=tmp_path / "d") / "metrics.json")
    for name, estimate in scores["scores"].items():
        assert one["measures"][f"dr_{name}"]["input"] == pytest.approx(estimate)


def test_an_enhancer_that_wipes_lesions_is_called_harmful(marked, tmp_path):
    def wipe(image):
        return ndimage.median_filter(image, (7, 7, 1))

    wiped = altered_set(marked, wipe, tmp_path / "wiped")
    out = assess(wiped, input=marked, out=tmp_path / "<b>")
    measures = json_of(out / "metrics.json")["measures"]
    assert measures["lesions_contrast_of_input"]["enhanced"]["high"] < 0.7
    assert measures["vessel_auroc"]["gain_over_input"]["high"] < 0
    page = (out / "report.html").read_text()
    assert page.count('class="harms"') >= 2
    assert "<b>" not in page


def test_halving_the_light_halves_the_contrast(marked, tmp_path):
    dim = altered_set(marked, lambda image: image // 2, tmp_path / "dim")
    measures = json_of(assess(dim, input=marked, out=tmp_path / "out") / "metrics.json")["measures"]
    assert measures["lesions_contrast_of_input"]["enhanced"]["value"] == pytest.approx(
        0.5, abs=0.02
    )


def test_sets_that_do_not_belong_together_are_refused(chain, trained, tmp_path):
    clean, poor, enhanced = chain
    other = degrade(data=clean, seed=1, out=tmp_path / "other")
    files = {"stranger.png": encoded(Image.fromarray(phantom(99, 96, "left").image))}
    stranger = ingest(write_files(tmp_path / "in", files), size=96, out=tmp_path / "stranger")
    wide = Image.fromarray(np.pad(phantom(0, 96, "left").image[12:-12], ((4, 4), (4, 4), (0, 0))))
    again = write_files(tmp_path / "again", {"phantom000_left.png": encoded(wide)})
    cropped_again = ingest(again, size=96, out=tmp_path / "cropped-again")
    for assessed, options, cause in [
        (cropped_again, {"input": clean}, "with --like"),
        (enhanced, {"input": other}, "was not made from --input"),
        (enhanced, {"input": poor, "reference": other}, "was not made from --reference"),
        (enhanced, {"input": poor, "dr_grader": trained("grader")}, "--target dr_grade"),
        (stranger, {"input": clean}, "lacks 1 of the ids"),
        (enhanced, {"input": poor, "where": "split=train"}, "trained or validated on"),
    ]:
        with pytest.raises(UserError, match=cause):
            assess(assessed, out=tmp_path / "out", **options)


def test_an_enhancer_that_paints_red_spots_is_called_harmful_and_shown(marked, trained, tmp_path):
    def paint(image):
        image = image.copy()
        image[60:66, 40:46, 1] //= 2
        return image

    painted = altered_set(marked, paint, tmp_path / "painted", {"split": ["test"]})
    out = assess(painted, input=marked, segmenters=trained("segmenter"), out=tmp_path / "out")
    metrics = json_of(out / "metrics.json")
    assert metrics["measures"]["new_red_spots"]["enhanced"]["value"] == 1
    assert metrics["measures"]["new_red_spots"]["flat_field"]["value"] == 0
    assert "vessel_dice" in metrics["measures"]
    page = (out / "report.html").read_text()
    assert "harms</th><td>100.0%" in page
    assert "Possible false lesions" in page


class ThresholdSegmenter:
    """Takes pixels without green for vessels, and pixels without blue for lesions."""

    def __init__(self):
        self.kinds = {"vessels": "vessels", "haemorrhages": "lesion"}

    def predict(self, images, fields):
        return {"vessels": 255 - images[..., 1], "haemorrhages": 255 - images[..., 2]}


def test_dice_is_against_the_clean_segmentation_and_only_new_lesions_count():
    clean = np.full((32, 32, 3), 255, np.uint8)
    clean[5, 2:22, 1] = 0
    clean[10:12, 10:12, 2] = 0
    degraded, enhanced = clean.copy(), clean.copy()
    degraded[5, 12:, 1] = 255
    enhanced[10:14, 10:14, 2] = 0  # a real lesion that has grown
    enhanced[20:22, 20:22, 2] = enhanced[26, 26, 2] = 0
    versions = {"reference": clean, "input": degraded, "enhanced": enhanced}
    row = Photograph(versions, np.ones((32, 32), bool), None, {}).measure_with(ThresholdSegmenter())
    assert (row["vessel_dice_input"], row["vessel_dice_enhanced"]) == (pytest.approx(2 / 3), 1)
    assert row["centreline_dice_input"] == pytest.approx(2 / 3)
    assert row["new_haemorrhages_count_enhanced"] == 2


@pytest.mark.parametrize(
    ("value", "low", "high", "judgement"),
    [
        (-0.01, -0.02, -0.005, "safe"),
        (0.05, 0.04, 0.06, "safe"),
        (0.5, 0.1, 0.9, "helps"),
        (-0.5, -0.9, -0.1, "harms"),
        (0.3, -0.3, 0.9, "unclear"),
        (3.0, None, None, "unclear"),
    ],
)
def test_a_verdict_needs_a_change_that_is_both_sure_and_large(value, low, high, judgement):
    assert judge_change({"value": value, "low": low, "high": high}, 0.2) == judgement
    if low is not None:  # the same, for a measure where less is better
        assert judge_change({"value": -value, "low": -high, "high": -low}, -0.2) == judgement


def test_a_flat_field_evens_out_a_ramp_of_light():
    fov = phantom(0, 96, "left").fov
    ramp = np.linspace(60, 180, 96).astype(np.uint8)[:, None, None] * fov[..., None].repeat(3, 2)
    corrected = flat_field(ramp, fov)
    assert corrected[fov].std() < ramp[fov].std() / 4
    assert corrected[fov].mean() == pytest.approx(ramp[fov].mean(), abs=3)
