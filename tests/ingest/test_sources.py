import errno
import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import encoded, eye, images_of, skipped_of, table_of, write_eyes, write_files

from hpc_retina import UserError, export, ingest
from hpc_retina.ingest import sources

FILES = {f"train/{n}_left.png": encoded(eye(n)) for n in range(5)}


def packed(kind, files=FILES):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:" + kind.partition(".")[2]) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def split(name, content, count=4):
    size = -(-len(content) // count)
    return {f"{name}.{n + 1:03}": content[n * size : (n + 1) * size] for n in range(count)}


@pytest.fixture(scope="module")
def from_folder(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("folder"), FILES)
    return ingest(folder, size=32, out=tmp_path_factory.mktemp("set"))


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz", "tar.xz"])
def test_an_archive_gives_the_set_that_its_folder_gives(kind, from_folder, tmp_path):
    write_files(tmp_path, {f"eyes.{kind}": packed(kind)})
    out = ingest(tmp_path / f"eyes.{kind}", size=32, shard_size=2, out=tmp_path / "set")
    assert table_of(out).equals(table_of(from_folder))
    assert (images_of(out) == images_of(from_folder)).all()


@pytest.mark.parametrize("given", ["eyes.zip.001", "eyes.zip.003", "eyes.zip.*", None])
def test_a_split_archive_is_read_whole_however_it_is_named(given, from_folder, tmp_path):
    folder = write_files(tmp_path / "download", split("eyes.zip", packed("zip")))
    out = ingest(sorted(folder.glob(given)) if given else folder, size=32, out=tmp_path / "set")
    assert (images_of(out) == images_of(from_folder)).all()


@pytest.mark.parametrize(("kind", "lost"), [("zip", 1), ("zip", 2), ("zip", 4), ("tar", 4)])
def test_a_missing_part_is_an_error(kind, lost, tmp_path):
    write_files(tmp_path, split(f"eyes.{kind}", packed(kind)))
    (tmp_path / f"eyes.{kind}.00{lost}").unlink()
    with pytest.raises(UserError, match="missing"):
        ingest(tmp_path / f"eyes.{kind}.003", out=tmp_path / "set")


def test_a_tar_cut_between_two_members_does_not_pass_for_whole(tmp_path):
    content = packed("tar")
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        cut = archive.getmembers()[3].offset
    write_files(tmp_path, {"eyes.tar": content[:cut]})
    with pytest.raises(UserError, match="cut short"):
        ingest(tmp_path / "eyes.tar", out=tmp_path / "set")


def test_a_damaged_member_is_skipped_and_the_rest_stored(tmp_path):
    content = bytearray(packed("zip"))
    content[200:220] = bytes(20)
    write_files(tmp_path, {"eyes.zip": bytes(content)})
    out = ingest(tmp_path / "eyes.zip", size=32, out=tmp_path / "set")
    assert list(skipped_of(out)) == ["train/0_left.png"]
    assert len(table_of(out)) == 4


def test_every_image_file_is_stored_or_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 10**5)
    jpeg = encoded(eye(), "JPEG")
    bad = {
        "cut.jpg": (jpeg[: len(jpeg) // 2], "cut short"),
        "empty.png": (b"", "empty"),
        "text.tif": (b"no picture", "not an image"),
        "huge.png": (bytes(10**5 + 1), "over the limit"),
        "phone.HEIC": (b"x", "not read"),
        "__MACOSX/._a.jpg": (b"x", "hidden"),
        "broken.zip": (b"PK", "damaged"),
    }
    folder = write_files(tmp_path / "in", {name: content for name, (content, _) in bad.items()})
    write_files(folder, {"a.JPG": jpeg, "notes.txt": "not an image file"})
    (folder / "gone.png").symlink_to("nowhere")
    (folder / "loop").symlink_to(".")
    out = ingest(folder, size=32, out=tmp_path / "set")
    assert list(table_of(out).index) == ["a"]
    reasons = skipped_of(out)
    assert reasons.keys() == {*bad, "gone.png"}
    assert all(cause in reasons[name] for name, (_, cause) in bad.items())


def test_a_passing_read_error_fails_its_shard_and_a_repeat_mends_it(tmp_path, monkeypatch):
    folder = write_eyes(tmp_path / "in", "a.png", "b.png", "c.png")
    real_open = Path.open

    def flaky(path, *arguments, **options):
        if path.name == "b.png":
            raise OSError(errno.EIO, "Input/output error", str(path))
        return real_open(path, *arguments, **options)

    options = {"size": 32, "shard_size": 1, "out": tmp_path / "set"}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", flaky)
        with pytest.raises(UserError, match=r"1 of 3 shards(.|\n)*b\.png: Input/output"):
            ingest(folder, **options)
    assert not (tmp_path / "set" / "set.json").exists()
    out = ingest(folder, **options)
    assert list(table_of(out).index) == ["a", "b", "c"]
    assert skipped_of(out) == {}


@pytest.mark.parametrize("files", [{"notes.txt": "x"}, {"bad.png": "x"}])
@pytest.mark.parametrize("alone", [True, False])
def test_a_source_without_a_usable_image_is_an_error(files, alone, tmp_path):
    others = [] if alone else [write_eyes(tmp_path / "good", "a.png")]
    with pytest.raises(UserError, match="usable"):
        ingest([*others, write_files(tmp_path / "in", files)], size=32, out=tmp_path / "set")
    assert not (tmp_path / "set" / "set.json").exists()


def test_ids_take_folders_only_where_stems_collide(tmp_path):
    names = ["a/x/1.png", "b/x/1.png", "a/2.png", "b/2.png", "a/3.png", "4.png", "4.tif"]
    out = ingest(write_eyes(tmp_path / "in", *names), size=32, out=tmp_path / "set")
    assert set(table_of(out).index) == {"a/x/1", "b/x/1", "a/2", "b/2", "3", "4.png", "4.tif"}


def test_two_sources_of_one_name_still_get_distinct_ids(tmp_path):
    folders = [write_eyes(tmp_path / site / "images", "1.png") for site in "ab"]
    assert table_of(ingest(folders, size=32, out=tmp_path / "set")).index.is_unique


def test_a_name_that_is_not_utf8_is_stored(tmp_path):
    folder = write_eyes(tmp_path / "in", os.fsdecode(b"caf\xe9_left.png"))
    assert list(table_of(ingest(folder, size=32, out=tmp_path / "set"))["patient"]) == [r"caf\xe9"]


def test_an_out_inside_the_source_is_not_ingested_by_a_repeat(tmp_path, capsys):
    folder = write_eyes(tmp_path, "a.png")
    for _ in range(2):
        ingest(folder, size=32, out=folder / "set")
    assert "Already finished" in capsys.readouterr().out


def test_a_moved_source_is_the_same_input_and_a_shrunk_one_is_not(tmp_path):
    out = ingest(write_eyes(tmp_path / "here", "a.png"), size=32, out=tmp_path / "set")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    ingest(moved, size=32, out=out)
    with pytest.raises(UserError, match=r"a\.png is no longer among the sources"):
        ingest(write_eyes(tmp_path / "other", "b.png"), size=32, out=out)


def test_a_folder_that_may_not_be_entered_is_listed_as_skipped(tmp_path, monkeypatch):
    folder = write_eyes(tmp_path / "in", "a.png", "locked/b.png", "x/@eaDir/a.png/T.png")
    real_iterdir = Path.iterdir

    def guarded(path):
        if path.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_iterdir(path)

    monkeypatch.setattr(Path, "iterdir", guarded)
    write_files(folder, {"~$grades.xlsx": "open in Excel", "grades.csv": "image,level\na,2"})
    out = ingest(folder, labels=folder, size=32, out=tmp_path / "set")
    assert table_of(out)["dr_grade"].to_dict() == {"a": 2}
    assert list(skipped_of(out)) == ["locked", "x/@eaDir/a.png/T.png"]


def with_header_field(content, offset, value):
    """A zip with one 16-bit field changed in each entry of its directory."""
    first, *entries = content.split(b"PK\1\2")
    changed = (e[: offset - 4] + value.to_bytes(2, "little") + e[offset - 2 :] for e in entries)
    return b"PK\1\2".join([first, *changed])


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ({"e.z01": b"PK\7\10", "e.zip": packed("zip")}, "e.zip", "spanned zip"),
        ({"e.z01": b"PK\7\10", "e.zip": packed("zip")}, "e.z01", "spanned zip"),
        ({"e.z01": b"PK\7\10", "e.zip": packed("zip")}, ".", "spanned zip"),
        ({"e.zip": packed("zip").replace(b"PK\5\6\0\0", b"PK\5\6\1\0")}, "e.zip", "spanned zip"),
        ({"e.zip": with_header_field(packed("zip"), 10, 9)}, "e.zip", "Deflate64"),
        ({"e.zip": with_header_field(packed("zip"), 8, 1)}, "e.zip", "password"),
    ],
    ids=range(6),
)
def test_a_zip_that_cannot_be_read_is_not_called_damaged(files, given, cause, tmp_path):
    with pytest.raises(UserError, match=cause) as refusal:
        ingest(write_files(tmp_path / "in", files) / given, out=tmp_path / "set")
    assert "damaged" not in str(refusal.value)


def test_our_own_outputs_under_a_source_are_not_photographs(from_folder, tmp_path):
    folder = write_eyes(tmp_path / "in", "a.png", "study/b.png", "run/samples/c.png")
    write_files(
        folder, {"study/metrics.json": '{"auc": 1}', "run/job/recipe.json": '{"format": 2,'}
    )
    for name in ("exported", "exported.zip"):
        export(from_folder, out=folder / name)
    listing = sources.list_sources([folder])
    assert [entry.name for entry in listing.images] == ["a.png", "study/b.png"]
    assert [name for name, _ in listing.skipped] == ["exported", "exported", "run"]
    assert len(sources.list_sources([folder / "exported.zip"]).images) == len(FILES)
