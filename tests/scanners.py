"""Phantoms as the files that scanners write, from the formats' public descriptions."""

import io
import struct
from datetime import date
from functools import cache

import numpy as np
import pandas as pd
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, OphthalmicTomographyImageStorage, generate_uid

from hpc_retina.phantoms.oct import Eye, phantom
from hpc_retina.store.shards import shard_paths
from hpc_retina.store.volumes import VolumeSet, finish_volume_set, write_volume_shard

SECRETS = ("Müller", "Erika", "HOSP-4711", "19570203")
NAME, GIVEN_NAME, HOSPITAL_ID, BIRTH = SECRETS
SCANNED = date(2021, 3, 14)
_INVALID = np.finfo(np.float32).max
_XML_LINES = ("ILM", "RNFL", "IPL", "INL", "OPL", "PR1", "RPE", "BM")
_LINE_NUMBERS = (0, 2, 4, 5, 6, 14, 16, 1)


@cache
def scan(pattern="volume", laterality="right", seed=0, scans=5, columns=64, fovea_um=(0, 0)):
    return phantom(Eye(seed, laterality, fovea_um), pattern, scans=scans, columns=columns)


def _ends_mm(volume, number):
    path = volume.positions[number].astype(float) / 1000 + 4.5
    if volume.pattern == "circle":
        return path[0], path.mean(axis=0)
    half = (path[1] - path[0]) / 2
    return path[0] - half, path[-1] + half


def _eye(volume, left, right):
    return {"left": left, "right": right}.get(volume.laterality, left[:0])


def _ticks(day):
    return (day - date(1601, 1, 1)).days * 864 * 10**9 + 4 * 10**11


def vol(volume, patient=HOSPITAL_ID, day=SCANNED):
    scans, rows, columns = volume.shape
    axial, lateral, between = (value / 1000 if value else 0 for value in volume.spacing)
    skip = 256 + 17 * 4 * columns
    header = bytearray(2048)
    struct.pack_into(
        "<12s3i3d2i", header, 0, b"HSF-OCT-103", columns, scans, rows, lateral, between, axial, 8, 8
    )
    pattern = {"line": 1, "circle": 2, "volume": 3}[volume.pattern]
    struct.pack_into("<4sQ2i", header, 84, _eye(volume, b"OS", b"OD"), _ticks(day), pattern, skip)
    struct.pack_into(
        "<21s7x4x4x24s", header, 140, patient.encode("latin-1"), NAME.encode("latin-1")
    )
    parts = [header, bytes(64)]
    for number in range(scans):
        start, end = _ends_mm(volume, number)
        lines = np.full((17, columns), _INVALID, "<f4")
        lines[list(_LINE_NUMBERS)] = volume.boundaries[number]
        raw = ((volume.bscans[number] / 255) ** 4).astype("<f4")
        raw[:5, :8] = _INVALID
        own = struct.pack("<12si4d2i", b"HSF-BS-103", skip, *start, *end, 17, 256)
        parts += [own.ljust(256, b"\0"), lines.tobytes(), raw.tobytes()]
    return b"".join(parts)


def radial_and_circles(lines, circles):
    """The scan of the optic nerve head: one `.vol` of straight B-scans, and then three circles."""
    first, *rest = map(vol, (*lines, *circles))
    data = bytearray(first + b"".join(one[2048 + 64 :] for one in rest))
    struct.pack_into("<i", data, 16, 1 + len(rest))
    struct.pack_into("<i", data, 96, 6)
    return bytes(data)


def e2e(*series):
    """Each of `series` is a patient's id, a volume and perhaps options of `_e2e_records`."""
    data, previous = bytearray(b"CMDb".ljust(36, b"\0") + b"MDbMDir".ljust(52, b"\0")), 0
    for number, (patient, volume, *options) in enumerate(series):
        records = list(_e2e_records(number, patient, volume, **dict(*options)))
        directory = len(data)
        data += struct.pack("<32x4x4I", len(records) + 1, directory, previous, 0)
        start = len(data) + 44 * (len(records) + 1)
        for ids, kind, content in records:
            data += struct.pack("<4I4i2H2I", len(data), start, len(content), 0, *ids, 1, 0, kind, 0)
            start += 60 + len(content)
        data += bytes(44) + b"".join(
            struct.pack("<12s12xI4x4i2H2I", b"MDbData", len(content), *ids, 1, 0, kind, 0) + content
            for ids, kind, content in records
        )
        previous = directory
    struct.pack_into("<I", data, 76, previous)
    return bytes(data)


def _e2e_records(number, patient, volume, day=SCANNED, aborted_after=None):
    scans, rows, columns = volume.shape
    person = struct.pack(
        "<31s66sIc25s",
        GIVEN_NAME.encode(),
        NAME.encode("latin-1"),
        int(BIRTH),
        b"F",
        patient.encode(),
    )
    yield (number, -1, -1, -1), 9, person
    yield (number, 1, number, -1), 11, bytes(14) + _eye(volume, b"L", b"R")
    for at in reversed(range(aborted_after or scans)):
        ids, circular = (number, 1, number, 2 * at), volume.pattern == "circle"
        start, end = (point / 0.29 for point in _ends_mm(volume, at))
        place = struct.pack(
            "<3I4fIff", 0, rows, columns, *start, *end, 0, 0, volume.spacing.axial_um / 1000
        )
        place += bytes(20) + struct.pack(
            "<4I2f4xQ", columns, scans, at, 1 + circular, *end, _ticks(day)
        )
        yield ids, 10004, place.ljust(428, b"\0")
        raw = np.maximum((volume.bscans[at] / 255) ** 4, 1e-12)
        exponent = np.floor(np.log2(raw))
        codes = ((exponent + 63) * 1024 + np.floor((raw / 2**exponent - 1) * 1024)).astype("<u2")
        yield (
            ids,
            0x40000000,
            struct.pack("<5I", 0, 0x02200201, codes.size, rows, columns) + codes.tobytes(),
        )
        for line, values in zip(_LINE_NUMBERS, volume.boundaries[at], strict=True):
            yield (
                ids,
                10019,
                struct.pack("<4I20x", 0, line, 0, columns) + values.astype("<f4").tobytes(),
            )


def _item(**elements):
    item = Dataset()
    item.update(elements)
    return item


def dicom(volume, placed="reference", change=lambda header: None):
    """`placed` by "reference" coordinates, in the "patient", "counted" up from 0, or not at all."""
    scans, rows, columns = volume.shape
    header = _item(
        SOPClassUID=OphthalmicTomographyImageStorage,
        SOPInstanceUID=generate_uid(entropy_srcs=[volume.id]),
        SpecificCharacterSet="ISO_IR 100",
        Modality="OPT",
        PatientName=f"{NAME}^{GIVEN_NAME}",
        PatientID=HOSPITAL_ID,
        PatientBirthDate=BIRTH,
        AcquisitionDateTime=f"{SCANNED:%Y%m%d}103000",
        ImageLaterality=_eye(volume, "L", "R"),
        NumberOfFrames=scans,
        Rows=rows,
        Columns=columns,
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        PixelData=volume.bscans.tobytes(),
        PerFrameFunctionalGroupsSequence=[_frame(volume, at, placed) for at in range(scans)],
    )
    change(header)
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    header.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def _frame(volume, number, placed):
    spacing = [round(value / 1000, 8) for value in volume.spacing[:2]]
    frame = _item(PixelMeasuresSequence=[_item(PixelSpacing=spacing)])
    ends = np.array(_ends_mm(volume, number))
    if placed == "reference":
        points = volume.positions[number] / 1000 + 4.5 if volume.pattern == "circle" else ends
        coordinates = (points[:, ::-1] * 85).ravel().tolist()
        frame.OphthalmicFrameLocationSequence = [_item(ReferenceCoordinates=coordinates)]
    if placed in ("patient", "counted"):
        x, y = ends[0].round(6) if placed == "patient" else (0, -number / 50)
        frame.PlanePositionSequence = [_item(ImagePositionPatient=[x, 0, -y])]
        frame.PlaneOrientationSequence = [_item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])]
    return frame


def heyex_xml(volume, day=SCANNED, name="export"):
    """The files of an export, whose pictures have names that do not give their order."""
    _, rows, columns = volume.shape
    axial, lateral, _ = (value and value / 1000 for value in volume.spacing)
    files = {"0F00BA40.tif": tiff([volume.bscans[0].T])}
    images = [_xml_image("LOCALIZER", "0F00BA40.tif", "", "")]
    for number, bscan in enumerate(volume.bscans):
        picture = f"{(number + 7) * 2654435761 % 2**32:08X}.tif"
        files[picture] = tiff([np.dstack([bscan] * 3)])
        start, end = (
            f"<Coord><X>{x:.4f}</X><Y>{y:.4f}</Y></Coord>" for x, y in _ends_mm(volume, number)
        )
        tag = "Center" if volume.pattern == "circle" else "End"
        context = (
            f"<Width>{columns}</Width><Height>{rows}</Height><ScaleX>{lateral}</ScaleX>"
            f"<ScaleY>{axial}</ScaleY><Start>{start}</Start><{tag}>{end}</{tag}>"
        )
        lines = "".join(
            f"<SegLine><Name>{line}</Name><Array>{' '.join(map(str, points))}</Array></SegLine>"
            for line, points in zip(_XML_LINES, volume.boundaries[number], strict=True)
        )
        images.append(_xml_image("OCT", picture, context, lines))
    text = (
        f'<?xml version="1.0" encoding="UTF-8"?><HEDX><BODY><Patient><ID>17</ID>'
        f"<LastName>{NAME}</LastName><PatientID>{HOSPITAL_ID}</PatientID><Study><StudyDate><Date>"
        f"<Year>{day.year}</Year><Month>{day.month}</Month><Day>{day.day}</Day></Date></StudyDate>"
        f"<Series><Modality>OCT</Modality><Laterality>{_eye(volume, 'L', 'R')}</Laterality>"
        f"{''.join(images)}</Series></Study></Patient></BODY></HEDX>"
    )
    return files | {f"{name}.xml": text.encode("latin-1")}


def _xml_image(kind, picture, context, lines):
    return (
        f"<Image><ImageType><Type>{kind}</Type></ImageType><OphthalmicAcquisitionContext>{context}"
        f"</OphthalmicAcquisitionContext><ImageData><ExamURL>file:///C:\\Export\\{picture}</ExamURL>"
        f"</ImageData><Segmentation>{lines}</Segmentation></Image>"
    )


def topcon(volume, suffix="fda", mode=2):
    """An `.fda` has JPEG 2000 pictures and the scanner's lines, and an `.fds` 16-bit pixels."""
    scans, rows, columns = volume.shape
    axial_um, lateral_um, between_um = volume.spacing
    field = columns * lateral_um / 1000, scans * (between_um or 0) / 1000, axial_um
    person = struct.pack("<32s32s32s8xB", HOSPITAL_ID.encode(), GIVEN_NAME.encode(), b"Muller", 2)
    when = SCANNED.timetuple()[:6]
    chunks = [
        (b"@PATIENT_INFO_02", person.ljust(640, b"\0")),
        (b"@CAPTURE_INFO_02", struct.pack("<2B104x6H", volume.laterality == "left", mode, *when)),
        (b"@PARAM_SCAN_04", struct.pack("<12x3d18x", *field)),
    ]
    if suffix == "fds":
        pixels = (volume.bscans.astype("<u2") * 257).tobytes()
        header = struct.pack("<B4IBI", mode, columns, rows, 16, scans, 0, len(pixels))
        chunks.append((b"@IMG_SCAN_03", header + pixels))
    else:
        content = struct.pack("<B8x3I4x", mode, columns, rows, scans)
        for bscan in volume.bscans:
            Image.fromarray(bscan).save(picture := io.BytesIO(), "JPEG2000")
            content += struct.pack("<I", picture.tell()) + picture.getvalue()
        chunks.append((b"@IMG_JPEG", content))
        for name, k in ((b"MULTILAYERS_1", 0), (b"MULTILAYERS_7", -1)):
            heights = (rows - volume.boundaries[::-1, k].round()).astype("<u2").tobytes()
            header = struct.pack("<20s2x3I", name, columns, scans, len(heights))
            chunks.append((b"@CONTOUR_INFO", header + heights))
    body = (bytes([len(n)]) + n + struct.pack("<I", len(data)) + data for n, data in chunks)
    return b"FOCTFDA" + bytes(8) + b"".join(body) + b"\0"


def nifti(voxels, sizes=(1, 1, 1), unit="mm"):
    import nibabel

    image = nibabel.Nifti1Image(voxels, np.diag([*sizes, 1]))
    image.header.set_xyzt_units(unit)
    return image.to_bytes()


def tiff(pages, **options):
    first, *rest = map(Image.fromarray, pages)
    first.save(buffer := io.BytesIO(), "TIFF", save_all=True, append_images=rest, **options)
    return buffer.getvalue()


def write_volumes(path, volumes, source=None, per_shard=4):
    shards = shard_paths(path, -(-len(volumes) // per_shard))
    for number, shard in enumerate(shards):
        with write_volume_shard(shard) as writer:
            for volume in volumes[number * per_shard :][:per_shard]:
                writer.add(volume)
    recipe = {"command": "segment" if source else "ingest", "settings": {}, "inputs": {}}
    finish_volume_set(path, shards, recipe, source=source and VolumeSet(source))
    return path


def segmented(volume, shift=0.0, flagged=(), seen=False):
    """Its true lines, moved down by `shift` rows, as a model's."""
    scans = volume.shape[0]
    return volume.segmented(
        volume.boundaries + np.reshape(shift, (-1, 1)),
        volume.boundary_names,
        uncertainty=np.full_like(volume.boundaries, 0.5),
        quality_score=np.arange(scans, dtype=float),
        flag_reasons=["no retina" if at in flagged else "" for at in range(scans)],
        seen_by_model=seen,
    )


def volumes_of(path):
    volumes = VolumeSet(path)
    return {row_id: volumes.volume(at) for at, row_id in volumes.table["id"].items()}


def thickness_of(path, layer="ILM to BM"):
    table = pd.read_csv(path / "thickness.csv")
    return table[table["layer"] == layer].set_index("id")
