"""From a file's bytes to a photograph and its field of view, or the reason to skip the file."""

import math
from dataclasses import replace

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus import screening
from hpc_retina.ingest.fundus.crop import SEARCH_SIZE, Field, find_field_in, grey_thumbnail
from hpc_retina.ingest.fundus.decoding import Photograph, decode_picture
from hpc_retina.ingest.fundus.dicom import decode_dicom, is_dicom
from hpc_retina.ingest.fundus.text import TEXT_SEARCH_SIZE, find_text, may_hold_text

_SAMPLED_SIDE = 5 * SEARCH_SIZE


def decode_photograph(data: bytes, min_side: int | None = None) -> Photograph:
    """Decode a file of any format. A JPEG may be decoded smaller, but not below `min_side`."""
    return decode_dicom(data) if is_dicom(data) else decode_picture(data, min_side)


def read_photograph(data: bytes, size: int | None = None) -> tuple[Photograph, Field]:
    """Decode a photograph, with enough pixels for a field of `size` px or else with all of them.

    Raises `Unusable` for a file that is damaged, or is not one fundus photograph.
    """
    photograph = decode_photograph(data, max(size, SEARCH_SIZE) if size else None)
    # A whole camera-size picture has far more pixels than the search for its field and text needs.
    searched = photograph.image if size else screening.sampled(photograph.image, _SAMPLED_SIDE)
    grey = grey_thumbnail(searched)
    field = find_field_in(grey)
    paper = screening.is_mostly_paper(grey, field)
    detailed = photograph
    may_have_text = field.is_fallback or may_hold_text(searched, field)
    if photograph.reduced and (paper or may_have_text):
        detailed = decode_photograph(data, TEXT_SEARCH_SIZE // 2)
    if paper and screening.is_report_page(detailed.image, field):
        raise Unusable("it is a report page or a drawing on white, not a photograph")
    if may_have_text:
        field = replace(field, text=find_text(detailed.image, field))
    if field.is_fallback and screening.is_blank(grey, field):
        raise Unusable("it shows no retina: it is a blank frame, or a mask with little marked")
    if screening.is_mask(photograph.image, grey, field):
        raise Unusable("it has only a few flat colours, so it is a mask and not a photograph")
    if screening.has_several_fields(grey, field):
        raise Unusable("it shows two or more fields of view: save each eye as a file of its own")

    if size and photograph.reduced and (span := field.span(photograph.image.width)) < size:
        photograph = decode_photograph(data, math.ceil(min(photograph.image.size) * size / span))
    return photograph, field
