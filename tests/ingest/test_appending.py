import h5py
import pytest
from scanners import scan, vol, volumes_of
from support import encoded, eye, json_of, table_of, write_eyes, write_files

from hpc_retina import UserError, ingest, verify
from hpc_retina.ingest import source_checks
from hpc_retina.ingest.fundus.job import PhotographIngestion
from hpc_retina.ingest.ledger import Ledger
from hpc_retina.ingest.sources import Reader
from hpc_retina.store.tables import split_of


def shards_of(path):
    return [shard["sha256"] for shard in json_of(path / "set.json")["shards"]]


@pytest.fixture
def clinic(tmp_path):
    """Ingests 2024/, of three photographs with labels, and any further sources."""
    folder = write_eyes(tmp_path / "2024", "a_left.png", "b_left.png", "x.png")
    write_files(tmp_path, {"labels.csv": "image,level,age\na_left,1,50\nb_left,2,60\n"})

    def run(*more):
        options = {"labels": tmp_path / "labels.csv", "size": 32, "shard_size": 2}
        return ingest([*more, folder], **options, out=tmp_path / "set")

    return run


def add_row(tmp_path, row):
    with (tmp_path / "labels.csv").open("a") as table:
        table.write(f"{row}\n")


def test_more_files_and_sources_keep_every_old_row_and_shard(clinic, tmp_path):
    out = clinic()
    before, shards = table_of(out), shards_of(out)
    write_files(tmp_path / "2024", {"A_right.png": encoded(eye(5))})
    add_row(tmp_path, "A_right,3,50")
    clinic()
    later = write_eyes(tmp_path / "2025", "b_right.png", "y.png", "x.png")
    after = table_of(clinic(later))
    assert after.iloc[:3].equals(before) and shards_of(out)[:2] == shards
    assert list(after.index[3:]) == ["A_right", "b_right", "2025/x", "y"]
    assert after.loc["A_right", ["patient", "dr_grade", "age"]].tolist() == ["a", 3, 50]
    assert (after.groupby("patient")["split"].nunique() == 1).all()


def test_any_lost_shard_is_made_again_as_it_was(clinic, tmp_path):
    clinic()
    later = write_eyes(tmp_path / "2025", "x.png")
    shards = shards_of(out := clinic(later))
    for path in (*out.glob("shards/*"), out / "set.json"):
        path.unlink()
    assert shards_of(clinic(later)) == shards


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (PhotographIngestion, "prepare"),
        (Ledger, "write"),
        (PhotographIngestion, "make"),
        (PhotographIngestion, "_finish_set"),
    ],
)
def test_an_append_that_is_stopped_anywhere_is_finished_by_a_repeat(
    clinic, tmp_path, monkeypatch, owner, step
):
    def stop(*arguments):
        raise KeyboardInterrupt

    shards = shards_of(clinic())
    later = write_eyes(tmp_path / "2025", "c.png")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, stop)
        clinic(later)
    assert list(table_of(out := clinic(later)).index) == ["a_left", "b_left", "x", "c"]
    assert shards_of(out)[:2] == shards


def test_an_append_that_failed_can_be_given_up(clinic, tmp_path):
    shards = shards_of(clinic())
    with pytest.raises(UserError, match="No image is usable"):
        clinic(write_files(tmp_path / "broken", {"c.png": b"no picture"}))
    assert shards_of(out := clinic()) == shards and len(list(out.glob("shards/*"))) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"2024/x.png": b"other"}, r"x\.png has changed"),
        (
            {"labels.csv": "image,level,age\na_left,1,50\nb_left,3,60"},
            "dr_grade of b_left.png was 2 and is now 3",
        ),
        (
            {"labels.csv": "image,level,age,split\na_left,1,50\nb_left,2,60\nb_right,2,60,test"},
            "split of b_left.png was unknown",
        ),
        (
            {"labels.csv": "image,level,age\na_left,1,50\nb_left,2,60\nb_right,2,60.5"},
            "whole numbers",
        ),
    ],
)
def test_a_change_to_what_the_set_holds_is_refused_by_name(clinic, tmp_path, files, message):
    shards = shards_of(out := clinic())
    write_files(tmp_path, files | {"2024/b_right.png": encoded(eye(7))})
    with pytest.raises(UserError, match=message):
        clinic()
    assert shards_of(out) == shards


def test_a_later_val_split_does_not_part_a_patient(tmp_path):
    patient = next(name for name in map(str, range(99)) if split_of(name) == "val")
    table = f"image,split\n{patient}_left,train\n{patient}_right,train\nother,val"
    options = {
        "labels": write_files(tmp_path, {"t.csv": table}) / "t.csv",
        "size": 32,
        "out": tmp_path / "set",
    }
    ingest(write_eyes(tmp_path / "in", f"{patient}_left.png"), **options)
    ingest(
        write_eyes(tmp_path / "in", f"{patient}_left.png", f"{patient}_right.png", "other.png"),
        **options,
    )
    assert table_of(tmp_path / "set").query(f"patient == '{patient}'")["split"].nunique() == 1


def test_scans_of_one_name_and_size_are_told_apart_by_their_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for seed, year in enumerate(("2025", "2024")):
        write_files(tmp_path / "all" / year, {"scan.vol": vol(scan(seed=seed), year)})
    out = ingest(tmp_path / "all/2025", out=tmp_path / "set")
    stored = volumes_of(ingest(tmp_path / "all", out=out))
    assert list(stored) == ["scan", "2024/scan"]
    assert [
        (v.boundaries == scan(seed=s).boundaries).all() for s, v in enumerate(stored.values())
    ] == [True] * 2
    write_files(tmp_path, {"other.key": "k" * 64})
    with pytest.raises(UserError, match="patient key"):
        ingest(tmp_path / "all", patient_key=tmp_path / "other.key", out=out)


def test_a_set_stays_readable_while_files_are_appended(clinic, tmp_path, monkeypatch):
    before, seen, make = table_of(out := clinic()), [], PhotographIngestion.make

    def reading(self, *part):
        make(self, *part)
        seen.append(table_of(out))

    monkeypatch.setattr(PhotographIngestion, "make", reading)
    assert len(table_of(clinic(write_eyes(tmp_path / "2025", "y.png")))) == 4
    assert seen[0].equals(before)


def write_camera_files(folder, first_seed):
    """Uncompressed, so that all have one size."""
    files = {f"{number}.bmp": encoded(eye(first_seed + number), "BMP") for number in range(4)}
    return write_files(folder, files)


@pytest.mark.parametrize("state", ["finished", "shard lost", "half made", "made without a record"])
def test_other_pixels_under_the_same_names_and_sizes_are_refused(tmp_path, state):
    options = {"size": 64, "shard_size": 2, "out": tmp_path / "set"}
    out = ingest(write_camera_files(tmp_path / "first", 0), **options)
    gone = {
        "shard lost": ["shards/00001.h5"],
        "half made": ["shards/00001.h5", "set.json"],
        "made without a record": [source_checks.SOURCE_CHECKSUMS],
    }
    for name in gone.get(state, ()):
        (out / name).unlink()
    shards = set(out.glob("shards/*"))
    with pytest.raises(UserError, match=r"0\.bmp has the same name and size as before, but other"):
        ingest(write_camera_files(tmp_path / "second", 4), **options)
    assert set(out.glob("shards/*")) == shards
    assert len(table_of(ingest(write_camera_files(tmp_path / "copy", 0), **options))) == 4


def test_untouched_files_are_not_read_again_and_the_job_reads_what_a_sample_leaves(
    tmp_path, monkeypatch, capsys
):
    read, names = Reader.read, []
    options = {"size": 32, "out": tmp_path / "set"}
    ingest(folder := write_camera_files(tmp_path / "in", 0), **options)
    monkeypatch.setattr(Reader, "read", lambda own, e: names.append(e.name) or read(own, e))
    monkeypatch.setattr(source_checks, "_MAX_SAMPLE_FILES", 1)
    ingest(folder, **options)
    assert "Already finished" in capsys.readouterr().out and not names

    copy = write_camera_files(tmp_path / "copy", 0)
    write_files(copy, {"3.bmp": encoded(eye(9), "BMP")})
    ingest(copy, **options, dry_run=True)
    assert names == ["0.bmp"]
    with pytest.raises(UserError, match=r"3\.bmp has the same name and size"):
        ingest(copy, **options)


def test_an_append_does_not_renew_the_checksum_of_a_damaged_shard(clinic, tmp_path):
    shards = shards_of(out := clinic())
    with h5py.File(out / "shards/00000.h5", "r+") as file:
        file["images"][0] = 0
    assert shards_of(clinic(write_eyes(tmp_path / "2025", "y.png")))[:2] == shards
    with pytest.raises(UserError, match="1 of 3 shards"):
        verify(out)
