import shutil
import sys

import pytest
from support import ROOT, cli, images_of, json_of, write_files

import hpc_retina
from hpc_retina import UserError, registry
from hpc_retina.cli.demo import write_phantoms
from hpc_retina.cli.main import main

EXAMPLE = ROOT / "docs/examples/flow_matching.py"


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) <= 150


def test_every_command_takes_the_example_from_outside_the_checkout(data, tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path / "my flow.py")
    monkeypatch.chdir(tmp_path)
    plugin = ["--plugin", "my flow.py"]
    training = ["--data", data, "--preset", "smoke", "--lr", 0.002, "--images", 64]
    assert (
        "Worker 1 of 2"
        in cli("train", "flow", *plugin, *training, "--workers", 2, "--out", "run")
        + (tmp_path / "run/job/logs/ray.log").read_text()
    )
    assert json_of(tmp_path / "run/run.json")["recipe"]["settings"]["lr"] == 0.002
    assert b"flow.py" not in (tmp_path / "run/model.safetensors").read_bytes()
    with pytest.raises(UserError, match="--plugin"):
        hpc_retina.generate("run", count=4, out="refused")

    assert main(["generate", *plugin, "run", "--count", "24", "--out", "synthetic"]) == 0
    model = hpc_retina.load_model("run", plugin="my flow.py")
    assert abs(images_of(tmp_path / "synthetic") - model.sample(range(24))).max() <= 1
    options = {"plugin": "my flow.py", "features": False}
    labels = write_phantoms(tmp_path / "more", 50)
    real = hpc_retina.ingest(labels.parent, size=32, out="real")
    result = hpc_retina.assess("synthetic", reference=real, out="result", **options)
    assert json_of(result / "metrics.json")["copies"]["synthetic"]["training_known"]

    space = 'method = "flow"\npreset = "smoke"\nspace = { lr = [0.001, 0.002] }'
    write_files(tmp_path, {"space.toml": space})
    found = hpc_retina.tune("space.toml", plugin="my flow.py", data=data, images=16, out="search")
    assert json_of(found / "search.json")["trials"] == 3


def test_an_installed_package_adds_a_method_through_an_entry_point(data, tmp_path, monkeypatch):
    files = {
        "flow_package.py": EXAMPLE.read_text(),
        "flow-1.dist-info/METADATA": "Name: flow\nVersion: 1\n",
        "flow-1.dist-info/entry_points.txt": "[hpc_retina.methods]\nflow = flow_package:FLOW\n",
    }
    monkeypatch.syspath_prepend(write_files(tmp_path / "site", files))
    monkeypatch.setattr(registry, "_installed_methods", registry._installed_methods.__wrapped__)
    run = hpc_retina.train("flow", data=data, preset="smoke", images=16, out=tmp_path / "run")
    assert type(hpc_retina.load_model(run)).__module__ == "flow_package"
    del sys.modules["flow_package"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "does not exist"),
        ("x = 1", "declares no method"),
        (EXAMPLE.read_text().replace('    "flow",', '    "gan",'), "is a built-in method"),
    ],
    ids=["missing", "empty", "taken"],
)
def test_a_bad_plugin_is_refused(text, cause, tmp_path, capsys):
    if text:
        (tmp_path / "mine.py").write_text(text)
    assert main(["train", "flow", "--plugin", str(tmp_path / "mine.py")]) == 1
    assert cause in capsys.readouterr().err
