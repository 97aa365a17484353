"""`--files`: results under the sources' names, on the sources' own pixel grids."""

import io
import zipfile
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from support import write_files

from hpc_retina import UserError, grade
from hpc_retina.cluster.launch import launch
from hpc_retina.metrics.segmentation import dice
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.files import FilesJob, output_stems
from hpc_retina.tasks.grading.config import GradeSettings
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.tasks.source_photograph import SourcePhotograph

ORIENTATION = ExifTags.Base.Orientation


@dataclass
class EchoJob(FilesJob[Grader]):
    """Writes each photograph back, with a mask of its bright disc."""

    options: GradeSettings
    command = "grade"
    capability = Grader

    def process(self, photo):
        square, _ = photo.crop(256)
        photo.write_mask("disc", square[..., 1].clip(27, None) - 27)
        photo.write_picture(photo.image, "an echo")
        return {}


def camera_file(kind="JPEG", **exif_tags):
    """An eye that is off centre in an oblong frame, and cut flat at the bottom."""
    eye = Image.fromarray(phantom(1, 300, "right").image[:-30])
    exif, file = Image.Exif(), io.BytesIO()
    exif.update({ExifTags.Base[name]: value for name, value in exif_tags.items()})
    ImageOps.expand(eye, (70, 9, 21, 0)).save(file, kind, quality=95, exif=exif)
    return file.getvalue()


@pytest.fixture
def echo(trained):
    def run(files, out, **options):
        settings = {"run": trained("grader"), "files": files, "out": out, **options}
        return launch(EchoJob(GradeSettings.check(settings)))

    return run


def test_results_lie_on_the_stored_grid_whatever_the_orientation(echo, tmp_path):
    files = {f"{n}.jpg": camera_file(Orientation=n, Artist="A Name") for n in range(1, 9)}
    source = write_files(tmp_path / "in", files)
    out = echo(source, tmp_path / "out")
    for n in range(1, 9):
        stored, picture = (Image.open(folder / f"{n}.jpg") for folder in (source, out))
        mask = Image.open(out / "disc" / f"{n}.png")
        assert np.abs(np.asarray(picture, int) - np.asarray(stored)).mean() < 1.5
        assert set(np.unique(mask)) == {0, 255}
        assert dice(np.asarray(mask) > 0, np.asarray(stored)[..., 1] >= 155) > 0.93
        assert picture.getexif().get(ORIENTATION, 1) == mask.getexif().get(ORIENTATION, 1) == n
        assert b"A Name" not in (out / f"{n}.jpg").read_bytes()
        assert b"an echo" in (out / f"{n}.jpg").read_bytes()


def test_names_and_formats_are_kept_and_bad_files_are_listed(echo, tmp_path):
    kinds = {"a/eye.JPG": "JPEG", "a/eye.tif": "TIFF", "job/x.png": "PNG", "=b.webp": "WEBP"}
    files = {name: camera_file(kind) for name, kind in kinds.items()}
    source = write_files(tmp_path / "in", {**files, "cut.jpg": camera_file()[:900], "s.vol": "x"})
    with zipfile.ZipFile(source / "more.zip", "w") as archive:
        archive.writestr("../../deep/eye.jpg", camera_file())
    out = echo(source, tmp_path / "out")
    table = pd.read_csv(out / "images.csv", index_col="source")
    assert table["outputs"].to_dict() == {
        "'=b.webp": "disc/=b.png; =b.png",
        "a/eye.JPG": "disc/a/eye.JPG.png; a/eye.JPG.JPG",
        "a/eye.tif": "disc/a/eye.tif.png; a/eye.tif.tif",
        "job/x.png": "disc/job~2/x.png; job~2/x.png",
        "more/deep/eye.jpg": "disc/more/deep/eye.png; more/deep/eye.jpg",
    }
    assert np.array_equal(Image.open(out / "a/eye.tif.tif"), Image.open(source / "a/eye.tif"))
    assert sorted(pd.read_csv(out / "skipped.csv")["source"]) == ["cut.jpg", "s.vol"]
    assert not list(out.rglob("*.h5"))


def test_repeating_makes_only_what_is_lost_and_refuses_other_files(echo, tmp_path, capsys):
    source = write_files(tmp_path / "in", {f"{n}.jpg": camera_file() for n in range(6)})
    out = echo(source, source / "results")
    kept = (out / "0.jpg").stat().st_mtime_ns
    echo(source, out)
    assert "Already finished" in "".join(capsys.readouterr())
    (out / "disc" / "5.png").unlink()
    echo(source, out)
    assert (out / "disc" / "5.png").exists()
    assert (out / "0.jpg").stat().st_mtime_ns == kept
    assert len(pd.read_csv(out / "images.csv")) == 6
    (source / "0.jpg").unlink()
    with pytest.raises(UserError, match="made in another way"):
        echo(source, out)


def test_wrong_input_is_refused_and_no_source_is_overwritten(data, trained, echo, tmp_path):
    source = write_files(tmp_path / "in", {"a.jpg": camera_file(), "bad/b.jpg": "text"})
    (tmp_path / "empty").mkdir()
    for options, message in [
        ({"files": source, "data": data}, "either --data"),
        ({}, "either --data"),
        ({"files": data}, "is a set"),
        ({"files": source, "where": "split=test"}, "--files has none"),
        ({"files": tmp_path / "empty"}, "holds no photograph"),
        ({"files": source / "bad"}, "No photograph is usable"),
    ]:
        with pytest.raises(UserError, match=message):
            grade(trained("grader"), out=tmp_path / "out", **options)
    with pytest.raises(UserError, match="did not make"):
        echo(source / "a.jpg", source)
    assert (source / "a.jpg").read_bytes() == camera_file()


@given(st.lists(st.from_regex(r"(job/|Job~2/)?[aA](~2)?(\.jpg|\.png){0,2}", fullmatch=True)))
def test_no_two_files_share_a_result(names):
    stems = [stem.casefold() for stem in output_stems(names)]
    assert len(set(stems)) == len(names)
    assert not any(stem.startswith("job/") for stem in stems)


@pytest.mark.parametrize(
    "picture",
    [np.full((64, 64, 3), 200.0), np.zeros((3, 64, 64), np.uint8), [[0]], "absent.jpg"],
    ids=["floats", "channels first", "list", "path"],
)
def test_what_is_no_picture_is_a_user_error(picture):
    with pytest.raises(UserError):
        SourcePhotograph.of(picture)
