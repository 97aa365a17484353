import shutil

import numpy as np
import pytest
from support import images_of, json_of, table_of

from hpc_retina import UserError, degrade, generate, load_model, open_set, train
from hpc_retina.store.lineage import run_behind
from hpc_retina.tasks.synthesis.networks import RetinaDecoder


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


@pytest.mark.parametrize(
    ("mix", "counts"),
    [("equal", [12] * 5), (["0=2", "4=1"], [40, 0, 0, 0, 20]), ({1: 0.25, 2: 0.75}, [0, 15, 45])],
)
@pytest.mark.parametrize("method", ["gan", "vae"])
def test_a_conditional_model_draws_the_wanted_mix(method, mix, counts, trained, tmp_path):
    out = generate(trained(method, condition="dr_grade"), count=60, mix=mix, out=tmp_path)
    assert np.bincount(table_of(out)["dr_grade"]).tolist() == counts


def test_classes_default_to_their_training_shares_and_change_the_image(data, trained, tmp_path):
    run = trained("gan", condition="quality")
    shares = table_of(data).query("split == 'train'")["quality"].value_counts()
    usual = generate(run, count=int(shares.sum()), out=tmp_path / "usual")
    assert table_of(usual)["quality"].value_counts().equals(shares)
    good, poor = (generate(run, count=4, mix=c, out=tmp_path / c) for c in ("Good", "reject"))
    assert np.abs(images_of(good) - images_of(poor)).mean() > 1
    with pytest.raises(UserError, match="learnt no quality usable"):
        generate(run, count=4, mix="usable", out=tmp_path / "usable")
    with pytest.raises(UserError, match="--condition"):
        generate(trained("gan"), count=4, mix="equal", out=tmp_path / "plain")


@pytest.mark.parametrize("size", [16, 21, 30])
@pytest.mark.parametrize("method", ["gan", "vae"])
@pytest.mark.parametrize("architecture", ["retina", "kaplan"])
def test_any_size_trains_and_draws(architecture, method, size, trained, tmp_path):
    blocks = {"depth": 1} if architecture == "retina" else {}
    run = trained(method, architecture=architecture, size=size, images=16, **blocks)
    assert images_of(generate(run, count=2, out=tmp_path)).shape == (2, size, size, 3)


def test_the_stored_field_of_view_is_where_the_image_is(trained, tmp_path):
    for item in open_set(generate(trained("gan"), count=10, out=tmp_path)):
        assert item["mask"].equal(item["image"].any(dim=0) > 0)


def test_mode_collapse_is_said(data, tmp_path, monkeypatch, capsys):
    paint = RetinaDecoder.paint
    monkeypatch.setattr(RetinaDecoder, "paint", lambda self, z, *rest: paint(self, 0 * z, *rest))
    run = train("gan", data=data, preset="smoke", images=16, out=tmp_path)
    assert "Mode collapse" in capsys.readouterr().out
    assert "Mode collapse" in (run / "report.html").read_text()


def test_a_set_made_from_a_synthetic_one_still_finds_its_run(trained, tmp_path):
    drawn = generate(trained("gan"), count=4, out=tmp_path / "drawn")
    degraded = degrade(data=drawn, out=tmp_path / "far" / "down" / "degraded")
    assert run_behind(degraded).path.samefile(trained("gan"))
