import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import encoded, eye

from hpc_retina.ingest.fundus.crop import crop_photograph, find_field
from hpc_retina.metrics import duplicates
from hpc_retina.metrics.duplicates import earlier_copies, matches_any
from hpc_retina.metrics.fingerprints import DIGITS, fingerprint

CHANGES = {
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "turned a little": lambda image: image.rotate(4, Image.Resampling.BICUBIC),
    "mirrored and turned": lambda image: ImageOps.mirror(image).rotate(-12, Image.BICUBIC),
    "on its side": lambda image: image.rotate(90, expand=True),
}


def code_of(image):
    image = Image.open(io.BytesIO(encoded(image, "JPEG", quality=90)))
    return fingerprint(*crop_photograph(image, find_field(image), 128))


@pytest.fixture(scope="module")
def originals():
    return [code_of(eye(seed, 192)) for seed in range(6)]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_is_a_duplicate_of_its_own_original_only(originals, change):
    copies = [code_of(CHANGES[change](eye(seed, 192))) for seed in range(6)]
    assert earlier_copies([*originals, *copies]) == {6 + seed: seed for seed in range(6)}


def test_a_fingerprint_of_the_first_release_matches_a_mirrored_copy(originals):
    mirrored = [code_of(ImageOps.mirror(eye(seed, 192))) for seed in range(6)]
    short = [code[:DIGITS] for code in originals[:3]]
    assert list(matches_any(mirrored, [*short, ""])) == [True] * 3 + [False] * 3
    assert matches_any(short, mirrored).all()


def test_real_photographs_are_recognised_when_mirrored_and_turned(real_data):
    files = sorted((real_data / "odir/images").iterdir())[-20:]
    images = [Image.open(file).convert("RGB") for file in files]
    known = list(map(code_of, images[:10]))
    copies = [code_of(CHANGES["mirrored and turned"](image)) for image in images]
    assert list(matches_any(copies, known)) == [True] * 10 + [False] * 10


def test_the_search_for_large_sets_finds_what_a_full_comparison_finds(monkeypatch):
    rng = np.random.default_rng(0)
    known = rng.random((300, 512)) < 0.5
    queries = known ^ (rng.random(known.shape) < np.linspace(0, 0.5, 300)[:, None])
    texts = [[np.packbits(bits).tobytes().hex() for bits in codes] for codes in (queries, known)]
    exact = matches_any(*texts)
    monkeypatch.setattr(duplicates, "_MAX_PAIRS_COMPARED_IN_FULL", 0)
    assert 100 < exact.sum() < 200 and (matches_any(*texts) == exact).all()
