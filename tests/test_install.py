"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import ROOT, json_of

pytestmark = pytest.mark.install


def run(*words, **options):
    answer = subprocess.run(words, capture_output=True, text=True, **options)
    assert not answer.returncode, answer.stdout + answer.stderr
    return answer.stdout


def install(way, tmp_path):
    """Install into a new environment. Returns a function that runs its `hpc-retina`."""
    source, env, work = tmp_path / "source", tmp_path / "env", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "hpc-retina-demo"))
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *words)
        package = f"git+{source.as_uri()}"
    venv.create(env, with_pip=True)
    # The dependencies are borrowed, since torch alone is a large download.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": env}))
    run(env / "bin/pip", "install", "--no-deps", package)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    work.mkdir()

    def command(*words):
        variables = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        return run(env / "bin/hpc-retina", *words, cwd=work, env=variables)

    where = run(env / "bin/python", "-c", "import hpc_retina; print(hpc_retina.__file__)", cwd=work)
    assert where.startswith(str(env))
    return command


def installed_files(tmp_path):
    (package,) = tmp_path.glob("env/lib/*/site-packages/hpc_retina")
    files = (file for file in package.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(package): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return folder, install("wheel", folder)


def test_a_git_url_installs_the_very_files_of_the_wheel(from_wheel, tmp_path):
    """So the demo need not run from both."""
    assert "usage: hpc-retina" in install("git", tmp_path)("--help")
    assert installed_files(tmp_path) == installed_files(from_wheel[0])


def test_an_installed_package_runs_the_demo_and_finds_what_it_ships(from_wheel):
    work, command = from_wheel[0] / "work", from_wheel[1]
    printed, demo = command("demo"), work / "hpc-retina-demo"
    assert f"{demo}/gan/report.html" in printed
    assert json_of(demo / "phantoms/set.json")["count"] == 241
    assert json_of(demo / "synthetic-phantoms/set.json")["count"] == 256
    psnr = json_of(demo / "enhancement-results/metrics.json")["measures"]["psnr"]
    assert psnr["gain_over_input"]["low"] > 0
    errors = json_of(demo / "thickness-results/metrics.json")["errors"]["model against grader"]
    assert errors["volumes"] == 1 and errors["boundaries"]["all"]["unsigned_px"]["value"] < 1
    assert command("demo").count("Already finished") == printed.count("$ hpc-retina")

    photographs = shutil.copytree(demo / "phantom-photographs", work / "train")
    shipped = ["--dataset", "eyepacs", "--slurm", "gpu", "--dry-run"]
    assert "--time=1440" in command("ingest", photographs, "--out", "set", *shipped)
