import shutil

import numpy as np
import pytest
import torch
from support import images_of, json_of, table_of

from hpc_retina import UserError, degrade, enhance, ingest, load_model, open_set, train
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.pictures import resize
from hpc_retina.store.runs import read_metrics
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.enhancement.cyclegan import CycleGanGenerator, PatchDiscriminator
from hpc_retina.tasks.enhancement.degradation import KINDS, degrade_photograph
from hpc_retina.tasks.enhancement.losses import gradient_penalty
from hpc_retina.tasks.enhancement.networks import Critic, ResidualEnhancer
from hpc_retina.tasks.enhancement.pairing import Pairing
from hpc_retina.tasks.enhancement.unpaired import validation_metrics
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.method import Sampler
from hpc_retina.training.presets import resolve_config

PAPER = resolve_config("enhancer", "ote-gan", None, {})


def test_the_ote_gan_networks_have_the_published_sizes_less_the_unused_parameters():
    generator = ResidualEnhancer(256, PAPER.widths, PAPER.depth, PAPER.attention)
    assert sum(p.numel() for p in generator.parameters()) == 4_470_699 - 6_640
    assert sum(p.numel() for p in Critic(256, PAPER.critic_widths).parameters()) == 8_393_665
    generator(torch.rand(1, 3, 16, 16), torch.ones(1, 1, 16, 16)).sum().backward()
    assert all(parameter.grad.any() for parameter in generator.parameters())


@pytest.mark.parametrize("cost", ["ms-ssim", "l1", "l2"])
def test_the_papers_recipe_trains_under_each_transport_cost(cost, data, tmp_path):
    small = {"size": 32, "widths": [4, 4, 4], "critic_widths": [4, 4], "images": 32}
    run = train("enhancer", data=data, preset="ote-gan", transport_cost=cost, out=tmp_path, **small)
    assert load_model(run).architecture == "residual-enhancer"
    assert read_metrics(run)[0]["transport"] > 0


def test_the_penalty_of_a_linear_critic_is_known():
    real, fake = torch.rand(2, 3, 1, 2, 2)
    penalty = gradient_penalty(lambda x: 1.5 * x.sum((1, 2, 3)), real, fake, torch.rand(3, 1, 1, 1))
    assert penalty.tolist() == pytest.approx([(3 - 1) ** 2] * 3)


def test_a_source_meets_targets_of_its_own_grade_or_any_if_it_has_none(data):
    pool = ImageDataset.of([ImageSet(data)], 32)
    pool = pool.subset((pool.table["dr_grade"] != 2) | (pool.table["quality"] == 2))
    pairing = Pairing(PAPER, pool)
    sources, targets = pairing.rows(Sampler(0, range(3000)))
    own = pairing.sources.table["dr_grade"].to_numpy()[sources]
    theirs = pairing.targets.table["dr_grade"].to_numpy()[targets]
    assert (own == theirs)[own != 2].all()
    assert len(set(theirs[own == 2])) > 1
    assert set(targets) == set(range(len(pairing.targets)))
    assert any("No good photograph has DR grade 2" in note for note in pairing.notes())


def test_two_sets_without_labels_can_be_source_and_target(photographs, tmp_path, capsys):
    good = ingest(photographs, size=32, out=tmp_path / "good")
    poor = degrade(data=good, out=tmp_path / "poor")
    options = {"data": [poor, good], "preset": "smoke", "out": tmp_path / "run"}
    with pytest.raises(UserError, match="--source input=1 --target input=2"):
        train("enhancer", **options)
    train("enhancer", source="input=1", target="input=2", **options)
    assert "Poor photographs without a DR grade" in capsys.readouterr().out


def test_a_short_training_gains_and_leaves_good_photographs_nearly_alone(data, tmp_path):
    small = {"size": 32, "view": 16, "knots": 8, "widths": [8, 16], "images": 360}
    last = read_metrics(train("enhancer", data=data, preset="cpu", out=tmp_path, **small))[-1]
    assert last["val_gain_db"] > 1
    assert last["val_passthrough_db"] > 30


@pytest.mark.parametrize("kind", KINDS)
def test_a_degradation_is_seeded_by_id_stays_in_the_field_and_scales(kind):
    small, large = (phantom(0, size, "left") for size in (128, 512))

    def degraded(eye, name="a", seed=0):
        return degrade_photograph(eye.image, eye.fov, kind, name, seed)[0].astype(int)

    assert (degraded(small) == degraded(small)).all()
    assert np.abs(degraded(small) - degraded(small, name="b")).mean() > 1
    assert np.abs(degraded(small) - degraded(small, seed=1)).mean() > 1
    assert not degraded(small)[~small.fov].any()
    assert np.abs(resize(degraded(large).astype(np.uint8), 128) - degraded(small)).mean() < 2


def test_degrade_records_its_parameters_whatever_else_is_in_the_set(data, tmp_path):
    whole = degrade(data=data, seed=3, out=tmp_path / "whole")
    part = degrade(data=data, seed=3, where="split=test", out=tmp_path / "part")
    assert (images_of(whole)[table_of(whole)["split"] == "test"] == images_of(part)).all()
    assert table_of(whole)["degradation_brightness"].between(0.7, 1.2).all()
    assert table_of(whole)[table_of(data).columns].equals(table_of(data))
    with pytest.raises(UserError, match="degraded before"):
        degrade(data=whole, out=tmp_path / "twice")


def test_enhance_keeps_columns_and_masks_and_marks_the_patients_it_knew(marked, trained, tmp_path):
    out = enhance(trained("enhancer"), data=marked, out=tmp_path)
    assert json_of(out / "set.json")["size"] == 96
    table = table_of(out)
    added = ["seen_by_enhancer", "enhancement_change", "enhancement_note", "reflections_removed"]
    assert table.drop(columns=added).equals(table_of(marked))
    masks = np.stack([item["mask"] for item in open_set(marked)])
    squares = ((images_of(out) - images_of(marked)) ** 2).mean(axis=3)
    change = np.sqrt(squares.sum((1, 2)) / masks.sum((1, 2)))
    assert list(table["enhancement_change"]) == pytest.approx(change, abs=0.01)
    assert list(table["seen_by_enhancer"]) == list(table["split"] != "test")
    for before, after in zip(open_set(marked), open_set(out), strict=True):
        torch.testing.assert_close(before["annotations"], after["annotations"])
        assert before["mask"].equal(after["mask"])
        assert not after["image"][:, ~after["mask"]].any()
    assert (images_of(out) != images_of(marked)).any()


def test_an_unfinished_set_keeps_no_shard_from_before_the_safeguards(data, trained, tmp_path):
    out = enhance(trained("enhancer"), data=data, out=tmp_path)
    expected = table_of(out)
    shutil.copyfile(ImageSet(data).shards[0], ImageSet(out).shards[0])
    (out / "set.json").unlink()
    assert table_of(enhance(trained("enhancer"), data=data, out=out)).equals(expected)


def test_cyclegan_has_the_published_sizes_and_its_preset_trains(data, tmp_path):
    paper = resolve_config("enhancer", "cyclegan", None, {})
    networks = (
        CycleGanGenerator(256, paper.widths, paper.depth),
        PatchDiscriminator(256, paper.critic_widths),
    )
    assert [sum(p.numel() for p in n.parameters()) for n in networks] == [11_378_179, 2_764_737]
    small = {"size": 30, "widths": [4, 4, 4], "depth": 1, "critic_widths": [4, 4], "images": 32}
    run = train(
        "enhancer", data=data, preset="cyclegan", validations=1, out=tmp_path / "run", **small
    )
    assert read_metrics(run)[0]["cycle"] > 0
    enhanced = enhance(run, data=data, out=tmp_path / "set")
    assert (images_of(enhanced) != images_of(data)).any()


@pytest.mark.parametrize(
    ("preset", "flags", "cause"),
    [
        ("cpu", {"attention": False}, "--generator restoring"),
        ("ott-gan", {"knots": 4}, "--generator residual"),
        ("ote-gan", {"vessel_weight": 1}, "--paired-weight 0"),
        ("cyclegan", {"transport_weight": 1}, "--generator cyclegan"),
    ],
)
def test_a_flag_without_effect_is_refused(preset, flags, cause):
    with pytest.raises(UserError, match=f"no effect with {cause}"):
        resolve_config("enhancer", preset, None, flags)


def test_no_search_is_won_by_idling_by_false_lesions_or_by_one_degradation(data):
    good = ImageDataset.of([ImageSet(data)], 32)
    good = good.subset(good.table.index < 4)
    clean = torch.tensor(good.images(range(4))) / 255

    def objectives(change):
        metrics = validation_metrics(change, good, 4, DistributedContext(torch.device("cpu")))
        return metrics["weakest_restoration"], metrics["restoration_db"]

    def restore(images, mask):
        return torch.lerp(images, clean, 0.7)

    def restore_and_paint(images, mask):
        restored = restore(images, mask)
        if not torch.allclose(images, clean):
            restored[:, 1, 15:17, 15:17] *= 0.7
        return restored

    def restore_only_the_dark(images, mask):
        return restore(images, mask) if images.mean() < 0.75 * clean.mean() else images

    assert objectives(lambda images, mask: images) == (0, 0)
    assert min(objectives(restore)) > 1
    assert objectives(restore_and_paint)[0] < 0
    assert max(objectives(lambda images, mask: restore(images, mask) * 1.05)) < 0
    weakest, mean = objectives(restore_only_the_dark)
    assert weakest == 0 < mean
