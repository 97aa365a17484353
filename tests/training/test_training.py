import shutil
import signal
import tomllib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import has_progress, json_of, start, table_of, training_data, wait_for, write_files

from hpc_retina import UserError, load_model, train
from hpc_retina.registry import BUILT_IN_METHODS, method_spec, method_specs
from hpc_retina.store.runs import read_metrics
from hpc_retina.store.sets import ImageSet
from hpc_retina.store.tensors import read_tensors
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.synthesis.kaplan import KaplanGan, KaplanVae
from hpc_retina.tasks.synthesis.vae import Vae, kl_divergence
from hpc_retina.training import checkpoints
from hpc_retina.training.data import select_images
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.loop import fit
from hpc_retina.training.method import Sampler
from hpc_retina.training.presets import resolve_config


def weights(run):
    return (run / "model.safetensors").read_bytes()


def stop_after(steps, run, method, data):
    config = resolve_config(method, "smoke", None, {})
    calls = iter(range(1, 10**6))
    chosen, distributed = (
        training_data(method, config, data),
        DistributedContext(torch.device("cpu")),
    )
    return fit(
        run,
        method_spec(method).method_class(config),
        config,
        chosen,
        distributed,
        lambda: next(calls) == steps,
    )


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_a_run_folder_explains_itself(method, trained):
    run = trained(method)
    assert tomllib.loads((run / "config.toml").read_text())["method"] == method
    assert any(name.startswith("val_") for record in read_metrics(run) for name in record)
    assert list(run.glob("events.out.tfevents.*"))
    report = (run / "report.html").read_text()
    assert report.count('src="data:image/png') == report.count("src=") >= 2
    assert not load_model(run).training


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_a_resumed_run_ends_with_the_weights_of_an_uninterrupted_one(method, data_for, tmp_path):
    data = data_for(method)
    assert stop_after(0, tmp_path / "whole", method, data)
    assert not stop_after(3, tmp_path / "resumed", method, data)
    assert not stop_after(9, tmp_path / "resumed", method, data)
    assert stop_after(0, tmp_path / "resumed", method, data)
    assert weights(tmp_path / "resumed") == weights(tmp_path / "whole")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(data, trained, tmp_path):
    stop_after(20, tmp_path, "gan", data)
    newest = checkpoints.saved(tmp_path)[-1]
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    assert stop_after(0, tmp_path, "gan", data)
    assert weights(tmp_path) == weights(trained("gan"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_is_finished_by_repeating_it(how, data, trained, tmp_path):
    words = ["--data", data, "--preset", "smoke", "--images", 2400, "--out", tmp_path]
    with start("train", "gan", *words, "--checkpoint-minutes", 0.002) as process:
        wait_for(lambda: has_progress(tmp_path))
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[0]
    assert not (tmp_path / "run.json").exists()
    train("gan", data=data, preset="smoke", images=2400, out=tmp_path)
    assert weights(tmp_path) == weights(trained("gan", images=2400))
    seen = [record["images_seen"] for record in read_metrics(tmp_path)]
    assert seen == sorted(seen)


def test_raising_images_continues_a_run_and_keeps_its_schedule(data, trained, tmp_path, capsys):
    run = shutil.copytree(trained("vae"), tmp_path / "run")
    train("vae", data=data, preset="smoke", images=400, out=run)
    assert "Resuming at 256" in capsys.readouterr().out
    counters = checkpoints.last_counters(run)
    assert (counters.images_seen, counters.schedule_images) == (400, 256)


def test_other_settings_or_data_are_refused_by_name(data, trained):
    run = trained("vae")
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        train("vae", data=data, preset="smoke", seed=1, out=run)
    with pytest.raises(UserError, match="images was 256 and is now 128"):
        train("vae", data=data, preset="smoke", images=128, out=run)
    with pytest.raises(UserError, match=r"input \(data\)"):
        train("vae", data=[data, data], preset="smoke", out=run)


def test_a_non_finite_loss_stops_the_run_and_leaves_a_good_checkpoint(data, tmp_path, monkeypatch):
    real_step = Vae.step

    def step(self, batch, step):
        if step.progress > 0.7:
            self.model.seed.weight.data.fill_(torch.nan)
        return real_step(self, batch, step)

    monkeypatch.setattr(Vae, "step", step)
    with pytest.raises(UserError, match=r"diverged(.|\n)*000000000128\.safetensors"):
        train("vae", data=data, preset="smoke", out=tmp_path)
    tensors, _ = read_tensors(checkpoints.saved(tmp_path)[-1], "checkpoint")
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert not (tmp_path / "model.safetensors").exists()
    train("vae", data=data, preset="smoke", images=128, out=tmp_path)
    assert json_of(tmp_path / "run.json")["model_images"] == 128


@pytest.mark.parametrize("method", [name for name in BUILT_IN_METHODS if name != "layers"])
def test_no_test_image_is_read(method, data_for, tmp_path, monkeypatch):
    data = data_for(method)
    read, real_image = set(), ImageSet.image
    monkeypatch.setattr(ImageSet, "image", lambda s, at: read.add(at) or real_image(s, at))
    train(method, data=data, preset="smoke", out=tmp_path)
    assert set(table_of(data)["split"].iloc[sorted(read)]) == {"train", "val"}


def test_no_test_scan_is_read(scans, tmp_path, monkeypatch):
    read, real_group = set(), VolumeSet._group
    monkeypatch.setattr(VolumeSet, "_group", lambda s, at: read.add(at) or real_group(s, at))
    train("layers", data=scans, preset="smoke", images=8, out=tmp_path)
    splits = VolumeSet(scans).table["split"]
    assert set(splits) - set(splits[sorted(read)]) == {"test"}


def test_the_model_kept_is_the_best_on_validation(data, tmp_path):
    run = train(
        "grader", data=data, preset="smoke", target="dr_grade", validations=16, out=tmp_path
    )
    losses = {r["images_seen"]: r["val_loss"] for r in read_metrics(run) if "val_loss" in r}
    assert json_of(run / "run.json")["model_images"] == min(losses, key=losses.get) < 512


def test_a_model_without_checkpoints_is_not_trained_over(data, trained, tmp_path):
    run = shutil.copytree(trained("vae"), tmp_path / "run", ignore=lambda *_: ["checkpoints"])
    with pytest.raises(UserError, match="no checkpoint to continue from"):
        train("vae", data=data, preset="smoke", images=400, out=run)
    assert weights(run) == weights(trained("vae"))


def test_a_run_that_ran_out_of_memory_at_once_takes_other_settings(data, tmp_path, monkeypatch):
    def step(self, batch, step):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Vae, "step", step)
        with pytest.raises(UserError, match="--micro-batch"):
            train("vae", data=data, preset="smoke", out=tmp_path)
    assert load_model(train("vae", data=data, preset="smoke", size=16, out=tmp_path)).size == 16


def test_an_unfinished_run_can_be_ended_where_it_is(data, tmp_path):
    words = ["--data", data, "--preset", "smoke", "--out", tmp_path]
    with start("train", "vae", *words, "--images", 10**6) as process:
        wait_for(lambda: read_metrics(tmp_path))
        process.terminate()
        process.wait(60)
    facts = json_of(train("vae", data=data, preset="smoke", images=8, out=tmp_path) / "run.json")
    assert facts["model_images"] == facts["images_seen"] > 8
    assert facts["validation"]


def test_settings_come_from_the_preset_then_the_file_then_flags(tmp_path):
    file = write_files(tmp_path, {"c.toml": "Batch-Size = 3\nseed = 4\n"}) / "c.toml"
    config = resolve_config("gan", "smoke", file, {"seed": "5"})
    assert (config.width, config.batch_size, config.seed) == (4, 3, 5)


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_a_runs_config_repeats_it(method, data_for, trained, tmp_path):
    config = trained(method) / "config.toml"
    again = train(method, data=data_for(method), config=config, out=tmp_path)
    assert weights(again) == weights(trained(method))


def test_every_preset_is_valid():
    for method, config in ((spec.name, spec.config) for spec in method_specs()):
        assert {"default", "cpu", "smoke"} <= config.presets.keys()
        assert all(resolve_config(method, preset, None, {}) for preset in config.presets)


def test_the_kaplan_networks_have_the_published_layers(data):
    chosen = select_images([ImageSet(data)], resolve_config("gan", "smoke", None, {}))[0]
    chosen = replace(chosen, size=64)
    gan, vae = (
        kind(resolve_config(m, "kaplan", None, {}), chosen)
        for m, kind in (("gan", KaplanGan), ("vae", KaplanVae))
    )

    def outputs(network):
        return [len(weight) for weight in network.parameters() if weight.ndim > 1]

    assert outputs(gan.model) == [512 * 16, 256, 256, 128, 128, 64, 64, 32, 32, 3]
    assert outputs(gan.discriminator) == [32, 64, 128, 256, 2]
    assert outputs(vae.model) == [512, 2 * 2, 512, 12288]


def test_kl_divergence_agrees_with_torch():
    mean, log_variance = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(
        normal(mean, (log_variance / 2).exp()), normal(0, 1)
    )
    assert torch.allclose(kl_divergence(mean, log_variance), expected.sum(1), atol=1e-5)


@given(count=st.integers(1, 50), epoch=st.integers(0, 9), seed=st.integers(0, 2**63 - 1))
def test_each_pass_shows_every_image_once(count, epoch, seed):
    rows = Sampler(seed, range(epoch * count, (epoch + 1) * count)).rows(count)
    assert sorted(rows) == list(range(count))


@given(workers=st.integers(1, 16), extra=st.integers(0, 40))
def test_shares_cover_a_batch_exactly(workers, extra):
    batch = range(workers + extra)
    shares = [
        batch[DistributedContext(torch.device("cpu"), r, workers).share(len(batch))]
        for r in range(workers)
    ]
    assert all(shares)
    assert [item for share in shares for item in share] == list(batch)
