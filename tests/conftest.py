import os
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported: tests run side by side

import pytest
import torch
from hypothesis import settings
from PIL import Image, ImageOps
from scan_sets import small_scan, write_scans
from support import encoded, write_files

import hpc_retina
from hpc_retina import registry
from hpc_retina.cli.demo import write_phantoms
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.phantoms.oct import Eye

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real photographs, which may not be redistributed."""
    if not os.environ.get("HPC_RETINA_TEST_DATA"):
        pytest.skip("set HPC_RETINA_TEST_DATA to the folder of real images (docs/architecture.md)")
    return Path(os.environ["HPC_RETINA_TEST_DATA"]) / "fundus"


@pytest.fixture(scope="session")
def photographs(tmp_path_factory):
    """80 phantom JPEG files of 40 patients, and labels.csv."""
    return write_phantoms(tmp_path_factory.mktemp("photographs"), 40).parent


@pytest.fixture(scope="session")
def data(photographs, tmp_path_factory):
    out = tmp_path_factory.mktemp("data")
    labels = photographs / "labels.csv"
    return hpc_retina.ingest(photographs, labels=labels, size=32, shard_size=30, out=out)


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """A volume set of one small phantom B-scan for each of 16 patients, left and right by turns."""
    eyes = [Eye(seed, "left" if seed % 2 else "right") for seed in range(16)]
    return write_scans(tmp_path_factory.mktemp("scans"), map(small_scan, eyes))


@pytest.fixture(scope="session")
def data_for(request):
    """The set that a method trains on."""
    special = {"layers": "scans", "segmenter": "marked", "vessel-gan": "anatomical"}
    return lambda method: request.getfixturevalue(special.get(method, "data"))


@pytest.fixture(scope="session")
def trained(data_for, tmp_path_factory):
    """The smoke run of a method, trained on first use."""
    runs = {}

    def run(method, **options):
        key = method, *options.items()
        if key not in runs:
            data, out = data_for(method), tmp_path_factory.mktemp(method)
            runs[key] = hpc_retina.train(method, data=data, preset="smoke", out=out, **options)
        return runs[key]

    return run


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """Left eyes at 96 px with vessel and lesion masks: the same patients, and a fifth test one."""
    files = {"recipe.toml": 'masks = { vessels = "{stem}_v", lesions = "{stem}_l" }'}
    for patient in [*range(40), 42]:
        eye, name = phantom(patient, 96, "left"), f"phantom{patient:03}_left"
        for end, pixels in (("", eye.image), ("_v", eye.vessels), ("_l", eye.lesions)):
            files[f"{name}{end}.png"] = encoded(ImageOps.expand(Image.fromarray(pixels), 4))
    folder = write_files(tmp_path_factory.mktemp("marked"), files)
    options = {"dataset": folder / "recipe.toml", "size": 96, "shard_size": 16}
    return hpc_retina.ingest(folder, out=folder / "set", **options)


@pytest.fixture(scope="session")
def anatomical(tmp_path_factory):
    """The same patients' left eyes at 96 px, graded, with masks of vessels, disc and lesions."""
    masks = 'vessels = "{stem}_v", optic_disc = "{stem}_d", haemorrhages = "{stem}_l"'
    files = {"recipe.toml": f'labels = "grades.csv"\nmasks = {{ {masks} }}'}
    files["grades.csv"] = "image,dr_grade\n"
    for patient in range(40):
        eye, name = phantom(patient, 192, "left"), f"phantom{patient:03}_left"
        files["grades.csv"] += f"{name},{0 if eye.dr_grade < 2 else 2}\n"
        layers = {"": eye.image, "_v": eye.vessels, "_d": eye.optic_disc, "_l": eye.lesions}
        for end, pixels in layers.items():
            files[f"{name}{end}.png"] = encoded(ImageOps.expand(Image.fromarray(pixels), 4))
    folder = write_files(tmp_path_factory.mktemp("anatomical"), files)
    return hpc_retina.ingest(folder, dataset=folder / "recipe.toml", size=96, out=folder / "set")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A tiny DINOv2 with random weights, saved as the published ones are."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    shape = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
    model = Dinov2Model(Dinov2Config(**shape, image_size=70, patch_size=14)).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return folder, model


@pytest.fixture(autouse=True)
def own_cache_and_plugins(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(registry, "_plugin_methods", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
