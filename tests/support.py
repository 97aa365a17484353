import io
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from scipy import ndimage

from hpc_retina.phantoms.fundus import phantom
from hpc_retina.registry import method_spec
from hpc_retina.store import pretrained
from hpc_retina.store.sets import ImageSet, finish_set
from hpc_retina.store.shards import shard_paths, write_shard

ROOT = Path(__file__).parent.parent
COMMAND = str(Path(sys.executable).with_name("hpc-retina"))


@cache
def eye(seed=0, size=96):
    """A phantom as a camera frames it."""
    return ImageOps.expand(Image.fromarray(phantom(seed, size, "right").image), (size // 6, 4))


def encoded(image, form="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_eyes(folder, *names):
    return write_files(folder, {name: encoded(eye(seed)) for seed, name in enumerate(names)})


def table_of(path):
    return ImageSet(path).table.set_index("id")


def images_of(path):
    images = ImageSet(path)
    return np.stack([images.image(position) for position in images.table.index]).astype(int)


def skipped_of(path):
    return dict(pd.read_csv(path / "skipped.csv").to_numpy())


def json_of(path):
    return json.loads(path.read_text())


@contextmanager
def start(*words, **options):
    """The running command, which does not outlive the block."""
    command = [COMMAND, *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def cli(*words, succeeds=True, **options):
    """What the command printed."""
    with start(*words, **options) as process:
        output = process.communicate(timeout=900)[0]
    assert (process.returncode == 0) == succeeds, output
    assert "Traceback" not in output, output
    return output


def wait_for(condition, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def has_progress(run, images=1):
    return any(int(file.stem) >= images for file in run.glob("checkpoints/[0-9]*.safetensors"))


def altered_set(source, change, out, where=None):
    """A set as another tool might make it: changed images, in another order, without labels."""
    images, (path,) = ImageSet(source, where), shard_paths(out, 1)
    with write_shard(path, images.size) as shard:
        for at, row in images.table[["id", "patient", "split"]].iloc[::-1].iterrows():
            shard.add(change(images.image(at)), images.mask(at), row.to_dict())
    finish_set(out, [path], {"command": "ingest", "settings": {}, "inputs": {}})
    return out


def posed(image, degrees, zoom):
    """A copy that is turned and zoomed about its centre."""
    cos, sin, centre = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), len(image) / 2
    matrix = np.array([[cos, -sin], [sin, cos]]) / zoom
    affine = np.column_stack([matrix, centre - matrix.sum(axis=1) * centre]).ravel().tolist()
    picture = Image.fromarray(image)
    return np.array(picture.transform(picture.size, Image.AFFINE, affine, Image.BICUBIC))


def planted(image, rng):
    """A copy that is flipped, shifted by a few pixels, recoloured and recompressed."""
    image = np.flip(image, tuple(np.flatnonzero(rng.random(2) < 0.5)))
    image = ndimage.shift(image / 255, (*rng.uniform(-4, 4, 2), 0), order=1)
    image = (image * rng.uniform(0.8, 1.2, 3)).clip(0, 1) ** rng.uniform(0.8, 1.25)
    jpeg = encoded(Image.fromarray((255 * image).astype(np.uint8)), "JPEG", quality=75)
    return np.array(Image.open(io.BytesIO(jpeg)))


def shuffled(image, rng):
    inside, image = image.any(axis=2), image.copy()
    image[inside] = rng.permutation(image[inside])
    return image


def training_data(method, config, path):
    method_class = method_spec(method).method_class(config)
    data = method_class.select_data(config, [method_class.open_set(path, {})])[0]
    weights = {setting: pretrained.fetch(name) for setting, name in config.pretrained().items()}
    return replace(data, pretrained=weights)


def compile_latex(file, folder):
    """Run pdflatex on a copy of `file` in `folder`, and check that the table fits the page."""
    (folder / "paper.tex").write_bytes(file.read_bytes())
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    answer = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert not answer.returncode, answer.stdout
    assert "Overfull" not in answer.stdout, answer.stdout
    assert "Float too large" not in answer.stdout, answer.stdout
