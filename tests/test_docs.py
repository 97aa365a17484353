import io
import os
import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scan_sets import small_scan
from scanners import scan, tiff, vol
from scipy.io import savemat
from support import ROOT, write_files

from hpc_retina.cli.demo import write_phantoms
from hpc_retina.cli.flags import parse
from hpc_retina.cli.main import main
from hpc_retina.config.base import flag
from hpc_retina.ingest.recipes import load_recipe
from hpc_retina.phantoms.oct import Eye
from hpc_retina.registry import COMMANDS, method_specs
from hpc_retina.tune.space import load_space

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CARDS = sorted(ROOT.glob("hpc_retina/builtin/*/CARD.md"))
SMALLER = {"--preset": "smoke", "--size": "32", "--count": "60", "--images": "64", "--workers": "1"}
PLACEMENT = {"--slurm", "--nodes"}
SHARED_SETS = {
    "sets/clinic": "ingest photos --labels grades.csv --size 32",
    "sets/oct": "ingest exports",
}
"""The sets that a page may use without making them."""
OTHER_PROGRAMS_FLAGS = {"--help", "--version", "--test-only", "--nv", "--rows"}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page, language="sh"):
    """The arguments of a page's commands. Those in `sh` blocks are run, and in `text` parsed."""
    text = "".join(blocks(page, language)).replace("\\\n", "")
    lines = (line for line in text.splitlines() if line.startswith("hpc-retina"))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *CARDS], ids=name_of)
def test_documented_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT / "docs/examples")  # where the plug-in is
    for words in commands(page) + commands(page, "text"):
        assert parse(words)[0] == words[0]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.is_file()
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


def test_the_flags_that_the_text_names_exist():
    declarations = [command.settings for command in COMMANDS.values()]
    declarations += [spec.config for spec in method_specs()]
    names = {name for settings in declarations for name in settings.model_fields}
    known = {flag(prefix + name) for name in names for prefix in ("", "no_")}
    for page in PAGES:
        named = set(re.findall(r"`(--[\w-]+)", page.read_text()))
        assert not named - known - OTHER_PROGRAMS_FLAGS, page.name


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with every file that the manual's commands name, all of them phantoms."""
    folder = tmp_path_factory.mktemp("study")
    grades = pd.read_csv(write_phantoms(folder / "photos", 70).rename(folder / "grades.csv"))
    shutil.copy(ROOT / "docs/examples/flow_matching.py", folder)
    (folder / "eyepacs").symlink_to("photos")
    eyeq = grades.assign(quality=grades["quality"].map({"good": 0, "reject": 2}))
    eyes = [small_scan(Eye(seed, "right"), "volume", scans=3) for seed in range(8)]
    files = {
        "eyeq/Label_EyeQ_train.csv": eyeq[:100].to_csv(),
        "eyeq/Label_EyeQ_test.csv": eyeq[100:].to_csv(),
        "exports/disc.vol": vol(scan("circle", scans=1, columns=768), "P9"),
        "stacks/a.tif": tiff(eyes[0].bscans),
        "eyes.csv": "file,eye\na,OD\n",
        "review.csv": "id,scan,decision\nscan0,1,reject\n",
        "foveas.csv": "id,fovea_scan,fovea_column\nscan0,1,30\n",
    }
    for number, eye in enumerate(eyes):
        files[f"exports/scan{number}.vol"] = vol(eye, f"P{number}")
        lines = np.moveaxis(eye.boundaries, 0, 2).round() + 1
        duke = {"images": np.moveaxis(eye.bscans, 0, 2), "manualLayers1": lines}
        savemat(buffer := io.BytesIO(), duke | {"manualLayers2": lines})
        files[f"2015_BOE_Chiu/Subject_0{number}.mat"] = buffer.getvalue()
    return write_files(folder, files | {".config/hpc-retina/patient.key": "k" * 64})


def expanded(words):
    """With each pattern replaced by the paths that it matches, as a shell does."""
    matches = [sorted(Path().glob(word)) if "*" in word else [] for word in words]
    return [
        str(path) for word, paths in zip(words, matches, strict=True) for path in paths or [word]
    ]


def small_and_local(words, backbone):
    """A documented command without its cluster flags, and with sizes that take seconds."""
    pairs = zip(["", *words], words, strict=False)
    words = [SMALLER.get(a, b) for a, b in pairs if not {a, b} & PLACEMENT]
    if words[0] in ("train", "tune") and not {"--preset", "--config", "--init"} & {*words}:
        words += ["--preset", "smoke"]
    if "--files" in words and "photos" in words:  # the built-in models work at full size
        words[words.index("photos")] = "photos/phantom000_left.jpg"
    if words[0] == "tune":
        words += ["--trials", "3"]
    if words[0] == "assess" and "--reference" in words and "--input" not in words:
        words += ["--backbone", str(backbone[0])]
    return words


def make_shared_sets(text, but=None):
    for folder, command in SHARED_SETS.items():
        if re.search(rf"{folder}(?![\w-])", text) and folder != but and not Path(folder).exists():
            assert main([*command.split(), "--out", folder]) == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) or blocks(page, "python")], ids=name_of
)
def test_every_documented_command_runs(page, study, backbone, tmp_path, monkeypatch):
    shutil.copytree(study, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    if page.name == "first-day.md":  # the built-in models work at full size
        for photograph in sorted(tmp_path.glob("photos/*.jpg"))[3:]:
            photograph.unlink()
    real = Path(os.environ.get("HPC_RETINA_TEST_DATA", "")) / "oct/rathke_circular/model2D.mat"
    for words in commands(page):
        if "model2D.mat" in words and not real.exists():
            continue  # the published model may not be redistributed
        words = [str(real) if word == "model2D.mat" else word for word in words]
        words = small_and_local(expanded(words), backbone)
        if page.name == "first-day.md" and words[0] == "ingest":
            words[words.index("--size") + 1] = "128"  # the least that builtin:quality takes
        make_shared_sets(" ".join(words), but=dict(pairwise(words)).get("--out"))
        assert main(words) == 0, words
    names = {}
    for example in blocks(page, "python"):
        make_shared_sets(example)
        exec(example.replace("size=64", "size=32"), names)


def test_the_documented_space_loads(tmp_path):
    (text,) = blocks(ROOT / "docs/search.md", "toml")
    space = load_space(write_files(tmp_path, {"space.toml": text}) / "space.toml", {}, {})
    assert (len(space.dimensions), list(space.baselines)) == (5, ["base", "paper"])


def test_the_documented_recipe_loads(tmp_path):
    (text,) = blocks(ROOT / "docs/datasets.md", "toml")[:1]
    parts = load_recipe(write_files(tmp_path, {"recipe.toml": text}) / "recipe.toml")
    assert [part.split for part in parts] == ["train", "test"]
    (text,) = blocks(ROOT / "docs/oct-files.md", "toml")
    (part,) = load_recipe(write_files(tmp_path, {"recipe.toml": text}) / "recipe.toml")
    assert part.oct.regions == [1, 2, 3]
