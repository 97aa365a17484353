"""Reading a Zeiss Cirrus cube, `.img`: bare 8-bit pixels, described only by the file's name.

OCT-Converter's reader needs the sizes as arguments, and returns the pixels in the file's order.
"""

import re
from collections.abc import Iterator

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.frames import Reading, ScanFile, header_date
from hpc_retina.store.volumes import Spacing, Volume

_ROWS = 1024
_CUBES = {128 * _ROWS * 512: (128, _ROWS, 512), 200 * _ROWS * 200: (200, _ROWS, 200)}
"""By the size of the file."""
_DEPTH_UM = 2000
_FIELD_UM = 6000
_EXPORT_NAME = re.compile(
    r"(?P<patient>.+?)_(?P<protocol>[^_]+)_(?P<month>\d+)-(?P<day>\d+)-(?P<year>\d{4})_[\d-]+_"
)
"""As in P123_Macular Cube 512x128_6-25-2019_10-51-44_OD_sn7564_cube_z.img."""


def read_cirrus(file: ScanFile) -> Iterator[Reading]:
    """A macular or optic disc cube, with the protocol's nominal size of 6 x 6 x 2 mm."""
    if len(file.data) not in _CUBES:
        raise Unusable("it does not have the size of a Cirrus cube of 512 x 128 or 200 x 200")
    if re.search("anterior|angio|flow", file.name, re.IGNORECASE):
        raise Unusable("by its name, it is not a structural scan of the retina")
    scans, rows, columns = shape = _CUBES[len(file.data)]
    side = re.search(r"(?:^|_)(OD|OS)(?:_|\.)", file.name)
    volume = Volume(
        id="",
        pattern="volume",
        # The file holds each B-scan turned by half a circle.
        bscans=np.frombuffer(file.data, np.uint8).reshape(shape)[:, ::-1, ::-1].copy(),
        spacing=Spacing(_DEPTH_UM / rows, _FIELD_UM / (columns - 1), _FIELD_UM / (scans - 1)),
        laterality={"OD": "right", "OS": "left"}[side[1]] if side else "",
    )
    if name := _EXPORT_NAME.match(file.name):
        yield Reading(volume, name["patient"], header_date(*name.group("year", "month", "day")))
    else:
        yield Reading(volume)
