import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import images_of, json_of, planted, posed, table_of

from hpc_retina import UserError, generate, ingest, load_model
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.pictures import write_grid
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.synthesis import memorisation
from hpc_retina.tasks.synthesis.memorisation import Screen, stored_patterns
from hpc_retina.tasks.synthesis.method import SynthesisMethod, read_grid
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.tasks.synthesis.screening import ScreenedModel

EYES = np.stack([phantom(seed, 64, "left").image for seed in range(40)])


def screen_of(pictures, threshold=0.45):
    return Screen(
        stored_patterns([pictures]), [str(row) for row in range(len(pictures))], threshold
    )


FIRST_HALF = screen_of(EYES[:20])


class Parrot(GenerativeModel):
    """Draws one of EYES at random."""

    def __init__(self):
        super().__init__(64, 1)
        self.eyes = torch.nn.Parameter(torch.tensor(EYES).permute(0, 3, 1, 2) / 255)

    def forward(self, noise, labels):
        return self.eyes[(torch.special.ndtr(noise[:, 0]) * len(EYES)).long()]


def test_altered_copies_are_traced_to_their_source_and_strangers_pass():
    screen, rng = screen_of(EYES[:20]), np.random.default_rng(0)
    scores, rows = screen.closest([planted(image, rng) for image in EYES[:20]])
    assert list(rows) == list(range(20))
    assert scores.min() > screen.threshold > screen.closest(EYES[20:])[0].max()
    assert screen.closest(np.zeros_like(EYES[:1]))[0][0] == 0


@given(st.integers(0, 19), st.floats(-20, 20), st.floats(0.85, 1.15), st.booleans())
def test_a_turned_and_zoomed_copy_is_found(row, degrees, zoom, mirrored):
    copy = posed(EYES[row, :, :: -1 if mirrored else 1], degrees, zoom)
    (score,), (found,) = FIRST_HALF.closest([copy])
    assert (found, score > FIRST_HALF.threshold) == (row, True)


def test_the_closest_image_is_found_among_many_and_in_either_precision(monkeypatch):
    rng = np.random.default_rng(0)
    strangers = rng.integers(40, 200, (600, 64, 64, 3), np.uint8)
    screen = screen_of(np.concatenate([strangers, EYES[:4]]))
    copies = [planted(image, rng) for image in EYES[:4]]
    results = []
    for bfloat16 in (False, True):
        monkeypatch.setattr(memorisation, "has_fast_bfloat16", lambda device, b=bfloat16: b)
        results.append(screen.closest([*copies, *EYES[4:8]]))
        assert list(screen.closest(EYES[:4, :, ::-1], any_pose=False)[1]) == [600, 601, 602, 603]
    assert list(results[0][1][:4]) == [600, 601, 602, 603]
    np.testing.assert_allclose(*results, atol=1e-5)


def test_copies_in_a_runs_sample_grids_are_greyed_out(tmp_path):
    write_grid(grid := tmp_path / "grid.png", EYES[12:28])
    assert SynthesisMethod._hide_copies(grid, FIRST_HALF) == 8
    assert (read_grid(grid)[:8] == 128).all()
    assert (read_grid(grid)[8:] == EYES[20:28]).all()


def test_on_real_photographs_copies_are_flagged_and_test_patients_are_not(real_data, tmp_path):
    labels = sorted(real_data.glob("eyepacs/labels/Label_EyeQ_*.csv"))
    out = ingest(real_data / "eyepacs_200px", labels=labels, size=64, out=tmp_path)
    dataset = ImageDataset.of([ImageSet(out, {"quality": ["good", "usable"]})], 64)
    train, val, test = (
        dataset.subset(dataset.table["split"] == s) for s in ("train", "val", "test")
    )
    screen, rng = Screen.of(train, val), np.random.default_rng(0)
    copies = [planted(image, rng) for image in train.images(range(300)).transpose(0, 2, 3, 1)]
    strangers = test.images(range(len(test))).transpose(0, 2, 3, 1)
    caught, accused = (
        np.mean(screen.closest(x)[0] > screen.threshold) for x in (copies, strangers)
    )
    print(f"Flagged: {caught:.1%} of planted copies, {accused:.1%} of test images.")
    assert caught >= 0.95
    assert accused <= 0.02
    dataset = ImageDataset.of(
        [ImageSet(out)], 64
    )  # with the rejects, some of which share dirt on a lens
    everything = Screen.of(*(dataset.subset(dataset.table["split"] == s) for s in ("train", "val")))
    assert np.mean(everything.closest(copies)[0] > everything.threshold) >= 0.95


def test_image_i_is_the_first_candidate_that_passes_in_any_batch():
    screen = screen_of(EYES[:12])
    drawer = ScreenedModel(Parrot(), screen, seed=0, cycle=[0])
    drawer.check()
    samples, redraws = drawer.generate(range(30))
    assert redraws.max() >= 2
    for number, picture in enumerate(samples.pictures):
        tries = [
            drawer.model.generate([number], 0, [0], n).pictures[0]
            for n in range(redraws[number] + 1)
        ]
        known = [(EYES[:12] == candidate).all((1, 2, 3)).any() for candidate in tries]
        assert known == [True] * redraws[number] + [False]
        assert (tries[-1] == picture).all()
        assert (drawer.generate([number])[0].pictures[0] == picture).all()


def test_a_model_that_mostly_copies_is_an_error():
    with pytest.raises(UserError, match="mostly copies"):
        ScreenedModel(Parrot(), screen_of(EYES[:32]), 0, [0]).check()
    with pytest.raises(UserError, match="all 30 candidates"):
        ScreenedModel(Parrot(), screen_of(EYES), 0, [0]).generate([0])


def test_generate_redraws_whatever_the_shards_and_says_how_many(trained, tmp_path, capsys):
    run = shutil.copytree(trained("gan"), tmp_path / "run")
    raw = load_model(run).sample(range(40))
    scores = screen_of(raw[[3, 17]]).closest(raw)[0]
    strict = screen_of(raw[[3, 17]], threshold=float(np.sort(scores)[-9]))  # one is borderline
    strict.save(run / "patient_data/screen.safetensors")
    one, other = (generate(run, count=40, shard_size=n, out=tmp_path / f"{n}") for n in (40, 7))
    assert np.abs(images_of(one) - images_of(other)).max() <= 1
    redrawn = table_of(one)["redraws"].to_numpy() > 0
    assert redrawn[[3, 17]].all()
    assert np.abs(images_of(one) - raw)[~redrawn].max() <= 1
    assert strict.closest(images_of(one).astype(np.uint8))[0].max() <= strict.threshold + 1e-6
    assert f"near-copies of a training image: {redrawn.sum()}." in capsys.readouterr().out


def test_the_weights_hold_no_patient_and_alone_cannot_screen(data, trained, tmp_path):
    run = shutil.copytree(trained("gan"), tmp_path / "run")
    shutil.rmtree(run / "patient_data")
    assert not any(b"phantom0" in f.read_bytes() for f in run.rglob("*") if f.is_file())
    with pytest.raises(UserError, match="--no-screen"):
        generate(run, count=4, out=tmp_path / "set")
    out = generate(run, count=4, screen=False, out=tmp_path / "set")
    assert "Not screened" in json_of(out / "set.json")["notes"][0]
