"""Who counts as the same person, from `ingest` through `train` to a score."""

import shutil

import pytest
from PIL import ImageOps
from support import encoded, eye, json_of, write_files

from hpc_retina import UserError, degrade, grade, ingest, train
from hpc_retina.metrics.leakage import SeenPatients
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet


def make_set(folder, pictures, split="test", **options):
    """A set of these pictures by file stem, of good and poor quality by turns."""
    files = {f"{stem}.png": encoded(picture) for stem, picture in pictures.items()}
    rows = [f"{stem},{('good', 'reject')[n % 2]},{split}" for n, stem in enumerate(pictures)]
    write_files(folder, {"labels.csv": "\n".join(["image,quality,split", *rows])})
    options = {"labels": folder / "labels.csv", "size": 64, "out": folder / "set", **options}
    return ingest(write_files(folder / "in", files), **options)


@pytest.fixture(scope="module")
def graders(tmp_path_factory):
    """By cohort, a grader of the patients 17 to 20 and of two images without a patient."""
    stems = ["17_left", "18_left", "19_left", "20_left", "IMG_001", "IMG_002"]
    runs = {}
    for cohort in (None, "north"):
        folder, pictures = (
            tmp_path_factory.mktemp("grader"),
            {s: eye(n) for n, s in enumerate(stems)},
        )
        data = make_set(folder, pictures, "train", cohort=cohort)
        options = {"preset": "smoke", "images": 4, "batch_size": 4, "size": 16}
        runs[cohort] = train("grader", data=data, **options, out=folder / "run")
    return runs


def left_out(data, run, other_cohort=False):
    images = ImageSet(data)
    seen = SeenPatients(images, [Run(run)], other_cohort)
    return set(images.table["id"][seen.among(images.table)]), " ".join(seen.notes(images.table))


@pytest.mark.parametrize(
    ("trained_on", "scored", "stated", "reason"),
    [
        ("north", "North", False, "their patient or a duplicate: 1."),
        ("north", "north", True, "their patient or a duplicate: 1."),
        ("north", "south", False, None),
        ("north", None, False, "same person: 1. If these are other people, pass --other-cohort"),
        (None, "south", False, "same person: 1."),
        (None, None, False, "same person: 1."),
        (None, None, True, None),
    ],
)
def test_an_equal_id_is_one_person_unless_the_cohorts_are_known_to_differ(
    graders, tmp_path, trained_on, scored, stated, reason
):
    pictures = {"0017_right": eye(10), "IMG_001": eye(11), "99_left": eye(12)}
    ids, notes = left_out(make_set(tmp_path, pictures, cohort=scored), graders[trained_on], stated)
    assert ids == ({"0017_right"} if reason else set())
    assert reason in notes if reason else "Left out" not in notes
    assert ("The user stated" in notes) == stated


def test_a_mirrored_and_turned_copy_gives_its_patient_away_in_any_cohort(graders, tmp_path):
    pictures = {
        "a_right": ImageOps.mirror(eye(0)).rotate(8),
        "a_left": eye(10),
        "copy": ImageOps.mirror(eye(4)),
        "b_left": eye(11),
    }
    data = make_set(tmp_path, pictures, cohort="south")
    assert left_out(data, graders["north"], True)[0] == {"a_right", "a_left", "copy"}


def test_a_collaborator_states_another_cohort_and_the_result_records_it(graders, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    for name in ("model.safetensors", "run.json"):
        shutil.copy(graders[None] / name, shared)
    data = make_set(tmp_path, {"17_left": eye(10), "18_left": eye(11)})
    unstated = json_of(grade(shared, data=data, out=tmp_path / "a") / "metrics.json")
    assert unstated["images"] == 0 and "--other-cohort" in " ".join(unstated["notes"])
    out = grade(shared, data=data, other_cohort=True, out=tmp_path / "b")
    stated = json_of(out / "metrics.json")
    assert stated["images"] == 2 and "The user stated" in " ".join(stated["notes"])
    assert json_of(out / "grading.json")["recipe"]["settings"]["other_cohort"] is True
    with pytest.raises(UserError, match="not another cohort"):
        left_out(graders[None].with_name("set"), shared, True)


def test_a_finished_set_can_be_given_a_cohort_once_and_passes_it_on(tmp_path):
    pictures = {"17_left": eye(0)}
    identity = ImageSet(make_set(tmp_path, pictures)).identity
    make_set(tmp_path, pictures, cohort="north")
    named = ImageSet(make_set(tmp_path, pictures))
    assert (named.cohort, named.identity) == ("north", identity)
    assert ImageSet(degrade(data=named.path, out=tmp_path / "derived")).cohort == "north"
    with pytest.raises(UserError, match="cohort north"):
        make_set(tmp_path, pictures, cohort="south")


@pytest.mark.parametrize(("cohort", "kept"), [("south", 2), ("north", 1), (None, 1)])
def test_val_loses_a_train_patient_of_another_set_only_if_they_may_be_one_person(
    graders, tmp_path, capsys, cohort, kept
):
    val = make_set(tmp_path, {"017_right": eye(10), "5_left": eye(11)}, "val", cohort=cohort)
    data = [graders["north"].with_name("set"), val]
    train("grader", data=data, preset="smoke", dry_run=True, out=tmp_path / "run")
    own = (ImageSet(data[0]).table["split"] == "val").sum()
    assert f"validating on {own + kept} val images" in capsys.readouterr().out
