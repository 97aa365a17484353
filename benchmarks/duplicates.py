"""How many changed copies of real photographs are recognised, and how many other pairs match.

python benchmarks/duplicates.py FOLDER [COUNT]
"""

import io
import sys
from pathlib import Path

from PIL import Image, ImageOps

from hpc_retina.ingest.fundus.crop import crop_photograph, find_field
from hpc_retina.metrics.duplicates import earlier_copies, matches_any
from hpc_retina.metrics.fingerprints import fingerprint

CHANGES = {
    "half the size": lambda image: image.reduce(2),
    "mirrored": ImageOps.mirror,
    "turned by 3 degrees": lambda image: image.rotate(3, Image.Resampling.BICUBIC),
    "mirrored, turned by 10": lambda image: ImageOps.mirror(image).rotate(
        10, Image.Resampling.BICUBIC
    ),
    "turned by 90": lambda image: image.rotate(90, expand=True),
}


def load(file: Path) -> Image.Image:
    image = Image.open(file)
    image.thumbnail((768, 768))
    return image.convert("RGB")


def code_of(image: Image.Image) -> str:
    return fingerprint(*crop_photograph(image, find_field(image), 256))


def as_jpeg(image: Image.Image) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return Image.open(buffer)


def main(folder: Path, count: int) -> None:
    files = sorted(folder.rglob("*.jp*g"))[-count:]
    originals = [code_of(load(file)) for file in files]
    chosen = range(0, len(files), max(1, len(files) // 100))[:100]
    for name, change in CHANGES.items():
        copies = {n: code_of(as_jpeg(change(load(files[n])))) for n in chosen}
        found = sum(matches_any([code], [originals[n]])[0] for n, code in copies.items())
        print(f"{name}: {found} of {len(copies)} recognised")
    pairs = earlier_copies(originals)
    print(f"Among the {len(files):,} originals, {len(pairs)} match an earlier one:")
    for copy, original in pairs.items():
        print(f"  {files[copy].name} and {files[original].name}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1000)
