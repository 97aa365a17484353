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
from hpc_retina.tasks.enhancement import inference
from hpc_retina.tasks.enhancement.degradation import KINDS, degrade_photograph
from hpc_retina.tasks.enhancement.losses import gradient_penalty
from hpc_retina.tasks.enhancement.networks import Critic, RelightingEnhancer, ResidualEnhancer
from hpc_retina.tasks.enhancement.pairing import Pairing
from hpc_retina.tasks.enhancement.preservation import Lesions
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
    assert any("No target has DR grade 2" in note for note in pairing.notes())


def test_two_sets_without_labels_can_be_source_and_target(photographs, tmp_path, capsys):
    good = ingest(photographs, size=32, out=tmp_path / "good")
    poor = degrade(data=good, out=tmp_path / "poor")
    options = {"data": [poor, good], "preset": "smoke", "out": tmp_path / "run"}
    with pytest.raises(UserError, match="--source input=1 --target input=2"):
        train("enhancer", **options)
    train("enhancer", source="input=1", target="input=2", **options)
    assert "Sources without a DR grade" in capsys.readouterr().out


def test_a_short_training_gains_and_leaves_good_photographs_nearly_alone(data, tmp_path):
    small = {"size": 32, "view": 16, "knots": 8, "widths": [8, 16], "images": 1600}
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
    assert table.drop(columns="seen_by_enhancer").equals(table_of(marked))
    assert list(table["seen_by_enhancer"]) == list(table["split"] != "test")
    for before, after in zip(open_set(marked), open_set(out), strict=True):
        torch.testing.assert_close(before["annotations"], after["annotations"])
        assert before["mask"].equal(after["mask"])
        assert not after["image"][:, ~after["mask"]].any()
    assert (images_of(out) != images_of(marked)).any()


def relighting(seed=None):
    torch.manual_seed(seed or 0)
    model = RelightingEnhancer(64, [4, 8], 1, True, 16, 8)
    if seed is not None:
        torch.nn.init.normal_(model.network.head.weight, std=0.15)
    return model.eval()


def test_an_untrained_enhancer_returns_any_size_unchanged():
    for size in (48, 64, 333):
        eye = phantom(0, size, "left")
        assert (inference.enhance_photograph(relighting(), eye.image, eye.fov) == eye.image).all()


def test_strips_leave_no_seams_and_the_training_size_gives_what_training_saw(monkeypatch):
    model, eye = relighting(1), phantom(0, 64, "left")
    images, mask = torch.tensor(eye.image).permute(2, 0, 1) / 255, torch.tensor(eye.fov).float()
    trained_on = model(images[None], mask[None, None])[0].permute(1, 2, 0).detach().numpy() * 255
    monkeypatch.setattr(inference, "_STRIP_PIXELS", 500)
    assert np.abs(inference.enhance_photograph(model, eye.image, eye.fov) - trained_on).max() < 0.6


@pytest.mark.parametrize("seed", range(4))
def test_whatever_its_weights_a_relighting_enhancer_keeps_lesions_finer_than_it_can_see(seed):
    eye = phantom(0, 768, "left")
    image, spots = eye.image // 2 + 40 * eye.fov[..., None].astype(np.uint8), np.zeros_like(eye.fov)
    spots[200:600:37, 200:600:37] = True
    image[spots] -= 20
    lesions = Lesions(spots, eye.fov)
    enhanced = inference.enhance_photograph(relighting(seed), image, eye.fov)
    assert np.abs(enhanced.astype(int) - image).mean() > 1
    assert lesions.contrast(enhanced) / lesions.contrast(image) > 0.97
