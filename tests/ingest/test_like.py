import pytest
from PIL import Image
from support import encoded, images_of, skipped_of, table_of, write_eyes, write_files

from hpc_retina import UserError, export, ingest
from hpc_retina.store.sets import ImageSet


def test_unchanged_files_come_back_as_the_set_that_they_left(marked, tmp_path):
    exported = export(marked, masks=True, out=tmp_path / "export")
    again = ingest(exported, like=marked, out=tmp_path / "set")
    assert table_of(again).equals(table_of(marked))
    assert (images_of(again) == images_of(marked)).all()
    before, after = ImageSet(marked), ImageSet(again)
    assert (after.mask(20) == before.mask(20)).all()
    assert (after.annotation("vessels", 20) == before.annotation("vessels", 20)).all()


def test_a_tool_s_own_names_are_read_by_pattern_and_other_sizes_are_skipped(data, tmp_path):
    first, second, last = table_of(data).index[[0, 1, -1]]
    grey = encoded(Image.new("RGB", (32, 32), (90, 90, 90)))
    files = {f"{name}_{kind}.png": grey for name in (first, last) for kind in ("fake", "real")}
    files[f"{second}_fake.png"] = encoded(Image.new("RGB", (64, 64)))
    folder, options = write_files(tmp_path / "in", files), {"like": data, "out": tmp_path / "set"}
    with pytest.raises(UserError, match="No file is named for an image"):
        ingest(folder, **options)
    with pytest.raises(UserError, match="--size has no effect"):
        ingest(folder, size=32, **options)
    out = ingest(folder, pattern="^(.+)_fake$", **options)
    assert list(table_of(out).index) == [first, last]
    assert (images_of(out)[1, ..., 0] == 90 * ImageSet(data).mask(79)).all()
    assert "64 x 64 px" in skipped_of(out)[f"{second}_fake.png"]
    write_files(folder, {f"{first}_fake.png": grey})
    with pytest.raises(UserError, match="made in another way"):
        ingest(folder, pattern="^(.+)_fake$", **options)


@pytest.mark.parametrize("hide_names", [False, True])
def test_ids_that_an_export_coded_are_recognised(hide_names, tmp_path):
    first = ingest(write_eyes(tmp_path / "in", "a/1.png", "b/1.png"), size=16, out=tmp_path / "set")
    exported = export(first, hide_names=hide_names, out=tmp_path / "export.zip")
    assert (
        images_of(ingest(exported, like=first, out=tmp_path / "again")) == images_of(first)
    ).all()
