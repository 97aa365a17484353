import shutil

import numpy as np
import pytest
from support import images_of, json_of, table_of

from hpc_retina import UserError, generate, load_model, train


@pytest.mark.parametrize("method", ["gan", "vae"])
def test_an_image_depends_only_on_the_model_the_seed_and_its_number(method, trained, tmp_path):
    run = trained(method)
    plain = generate(run, count=90, out=tmp_path / "plain")
    sharded = generate(run, count=100, shard_size=7, workers=2, out=tmp_path / "sharded")
    reseeded = generate(run, count=90, seed=1, out=tmp_path / "reseeded")
    assert np.abs(images_of(plain) - images_of(sharded)[:90]).max() <= 1
    assert table_of(plain).equals(table_of(sharded)[:90])
    assert np.abs(load_model(run).sample([41]) - images_of(plain)[41]).max() <= 1
    assert np.abs(images_of(plain) - images_of(reseeded)).max() > 1
    assert not set(table_of(plain)["patient"]) & set(table_of(reseeded)["patient"])


def test_a_repeat_makes_only_the_missing_shards(trained, tmp_path):
    out = generate(trained("gan"), count=30, shard_size=10, out=tmp_path)
    manifest, kept = json_of(out / "set.json"), (out / "shards/00000.h5").stat().st_ino
    (out / "shards/00001.h5").unlink()
    generate(trained("gan"), count=30, shard_size=10, out=out)
    assert json_of(out / "set.json") == manifest
    assert (out / "shards/00000.h5").stat().st_ino == kept


def test_no_set_mixes_two_models(data, trained, tmp_path):
    run = shutil.copytree(trained("gan"), tmp_path / "run")
    out = generate(run, count=20, shard_size=10, out=tmp_path / "set")
    for name in ("set.json", "shards/00001.h5"):
        (out / name).unlink()
    train("gan", data=data, preset="smoke", images=320, out=run)
    with pytest.raises(UserError, match=r"input \(model\) is not the same"):
        generate(run, count=20, shard_size=10, out=out)


def test_only_a_whole_gan_or_vae_can_generate(data, trained, tmp_path):
    with pytest.raises(UserError, match="train enhancer"):
        generate(trained("enhancer"), count=1, out=tmp_path / "set")
    with pytest.raises(UserError, match="not a finished run"):
        generate(data, count=1, out=tmp_path / "set")
    run = shutil.copytree(trained("gan"), tmp_path / "run")
    (run / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="Repeat the `train` command"):
        generate(run, count=1, out=tmp_path / "set")
