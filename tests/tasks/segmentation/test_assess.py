"""`assess` of segmented photographs, on a set whose predictions are known."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from support import json_of

from hpc_retina import UserError, assess, segment
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.store.sets import finish_set
from hpc_retina.store.shards import write_shard

SIZE, COUNT = 96, 9
SEEN, UNDRAWN, WORST = 0, 1, 5


@pytest.fixture(scope="module")
def segmented(tmp_path_factory):
    """The set, and the drawn, predicted and second observer's pixels that must be scored."""
    out, pixels = tmp_path_factory.mktemp("segmented"), []
    masks = {"annotations": ["vessels", "second_vessels"], "predictions": ["vessels", "lesions"]}
    shards = [out / "shards" / f"{number:05}.h5" for number in range(2)]
    for path, numbers in zip(shards, (range(2), range(2, COUNT)), strict=True):
        with write_shard(path, SIZE, **masks) as shard:
            for number in numbers:
                eye = phantom(number, SIZE, "left")
                blurred = ndimage.gaussian_filter(
                    eye.vessels * 255.0, 2 if number == WORST else 0.6
                )
                predicted = blurred.astype(np.uint8) * eye.fov
                second = ndimage.binary_dilation(eye.vessels) & eye.fov
                drawn = (
                    {} if number == UNDRAWN else {"vessels": eye.vessels, "second_vessels": second}
                )
                row = {"id": f"<eye{number}>", "patient": f"p{number}", "split": "test"}
                predictions = {"vessels": predicted, "lesions": eye.lesions * np.uint8(255)}
                row |= {"seen_by_segmenter": number == SEEN}
                shard.add(eye.image, eye.fov, row, drawn, predictions)
                if number not in (SEEN, UNDRAWN):
                    pixels.append([plane[eye.fov] for plane in (eye.vessels, predicted, second)])
    finish_set(out, shards, {"format": 2, "command": "segment", "settings": {}, "inputs": {}})
    return out, [np.concatenate(planes) for planes in zip(*pixels, strict=True)]


def test_unseen_drawn_images_are_scored_and_all_are_measured(segmented, tmp_path):
    folder, (drawn, predicted, second) = segmented
    out = assess(folder, out=tmp_path)
    result = json_of(out / "metrics.json")["masks"]["vessels"]
    scores = result["scores"]
    assert result["images"] == COUNT - 2
    assert scores["dice"]["value"] == pytest.approx(f1_score(drawn, predicted >= 128))
    assert scores["auroc"]["value"] == pytest.approx(roc_auc_score(drawn, predicted))
    assert scores["aupr"]["value"] == pytest.approx(average_precision_score(drawn, predicted))
    assert all(score["low"] <= score["value"] <= score["high"] for score in scores.values())
    observer = result["second_observer"]["scores"]
    assert observer["dice"]["value"] == pytest.approx(f1_score(drawn, second))

    table = pd.read_csv(out / "images.csv")
    assert len(table) == COUNT and table["vessel_density"].notna().all()
    assert scores["mean_dice"]["value"] == pytest.approx(table["vessels_dice"].mean())
    assert list(table.index[table["vessels_dice"].isna()]) == [SEEN, UNDRAWN]
    for _, row in table.iterrows():
        assert all(name in row["empty_reasons"] for name in row.index[row.isna()])
    page = (out / "report.html").read_text()
    assert "<eye" not in page
    assert page.partition("&lt;eye")[2].startswith(f"{WORST}&gt;")


def test_a_set_without_drawn_masks_is_only_measured(data, trained, tmp_path):
    with pytest.raises(UserError, match="run `segment`"):
        assess(data, out=tmp_path / "out")
    folder = segment(trained("segmenter"), data=data, where="split=test", out=tmp_path / "set")
    out = assess(folder, out=tmp_path / "out")
    assert json_of(out / "metrics.json")["masks"] == {}
    assert "vessel_tortuosity" in pd.read_csv(out / "images.csv")
    assert "least vessel come first" in (out / "report.html").read_text()
