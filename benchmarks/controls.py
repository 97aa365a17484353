"""Checks on the synthesis measures:  controls.py REAL_SET GAN_RUN DRIVE_SET

Prints the screen's hit rates and the vessel filter's agreement with DRIVE's masks, and writes three
spoilt copies of the val images into the current folder, for `assess`.
"""

import io
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from hpc_retina.store.pictures import resize
from hpc_retina.store.runs import SCREEN
from hpc_retina.store.sets import ImageSet, finish_set
from hpc_retina.store.shards import shard_paths, write_shard
from hpc_retina.store.tables import CODES
from hpc_retina.tasks.synthesis.memorisation import Screen
from hpc_retina.tasks.synthesis.vessels import GRID, segment_vessels, tree_measures

RNG = np.random.default_rng(0)


def pictures(path: Path, split: str) -> list[np.ndarray]:
    """All but the rejects."""
    images = ImageSet(path, {"split": [split]})
    kept = images.table["quality"] != CODES["quality"].index("reject")
    return [images.image(position) for position in images.table.index[kept]]


def plant(image: np.ndarray, jpeg_quality: int) -> np.ndarray:
    """A copy that is mirrored, turned, zoomed, shifted, recoloured and compressed."""
    flipped = np.flip(image, tuple(np.flatnonzero(RNG.random(2) < 0.5)))
    side, angle = len(image), np.radians(RNG.uniform(-20, 20))
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = turn / RNG.uniform(0.85, 1.15)
    offset = side / 2 - matrix @ (side / 2 + RNG.uniform(-1, 1, 2) * side / 16)
    affine = np.column_stack([matrix, offset]).ravel().tolist()
    posed = Image.fromarray(flipped).transform((side, side), Image.AFFINE, affine, Image.BICUBIC)
    moved = np.array(posed) / 255
    recoloured = (moved * RNG.uniform(0.8, 1.2, 3)).clip(0, 1) ** RNG.uniform(0.8, 1.25)
    file = io.BytesIO()
    Image.fromarray((255 * recoloured).astype(np.uint8)).save(file, "JPEG", quality=jpeg_quality)
    return np.array(Image.open(file))


def check_screen(real: Path, run: Path) -> None:
    screen, train = Screen.load(run / SCREEN), pictures(real, "train")[:200]
    groups = {f"copies at JPEG {q}": [plant(image, q) for image in train] for q in (90, 50)}
    for name, group in {**groups, "test images": pictures(real, "test")}.items():
        flagged = np.mean(screen.closest(group)[0] > screen.threshold)
        print(f"Flagged {flagged:.1%} of {len(group)} {name}")


def check_vessels(path: Path) -> None:
    drive = ImageSet(path, {"split": ["test"]})
    for size in (64, 256):
        dice, ours, theirs = [], [], []
        for at in drive.table.index:
            fov = resize(drive.mask(at), size)
            found = segment_vessels(resize(drive.image(at), size), fov)
            drawn = resize(drive.annotation("vessels", at).astype(np.uint8) * 255, GRID) > 80
            dice.append(2 * (found & drawn).sum() / (found.sum() + drawn.sum()))
            ours.append(tree_measures(found, fov))
            theirs.append(tree_measures(drawn, fov))
        print(f"DRIVE at {size} px: Dice {np.mean(dice):.2f}")
        for name in ours[0]:
            a, b = ([row[name] for row in rows] for rows in (ours, theirs))
            correlation = np.corrcoef(a, b)[0, 1]
            print(f"  {name}: {np.mean(a):.2f}, masks {np.mean(b):.2f}, r {correlation:.2f}")


def write_control(
    name: str, images: list[np.ndarray], change: Callable[..., tuple[np.ndarray, np.ndarray]]
) -> None:
    (path,) = shard_paths(Path(name), 1)
    with write_shard(path, len(images[0])) as shard:
        for number, image in enumerate(images):
            row = {"id": str(number), "patient": str(number), "split": "test", "quality": 0}
            changed, fov = change(image, image.any(axis=2))
            shard.add(changed, fov, row)
    finish_set(Path(name), [path], {"command": "control", "settings": {}, "inputs": {}})


def shuffle(image: np.ndarray, fov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    image = image.copy()
    image[fov] = RNG.permutation(image[fov])
    return image, fov


def main(real: Path, run: Path, drive: Path) -> None:
    check_screen(real, run)
    check_vessels(drive)
    val = pictures(real, "val")
    write_control("blurred", val, lambda x, fov: (ndimage.gaussian_filter(x, (1.5, 1.5, 0)), fov))
    write_control("shuffled", val, shuffle)
    write_control("collapsed", val[:8:2] * (len(val) // 4), lambda x, fov: (x, fov))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
