import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.layer_masks import mask_boundaries


@given(st.lists(st.lists(st.integers(0, 4), min_size=3, max_size=3), min_size=1, max_size=6))
def test_a_mask_gives_back_the_lines_that_drew_it_even_where_layers_vanish(heights):
    lines = np.cumsum([[2, top, 1, *middle, 3] for top, *middle in heights], axis=1).T
    lines[1:] += 1
    mask = (np.arange(30)[:, None, None] >= lines).sum(axis=1) % 6
    found = mask_boundaries(
        Image.fromarray(mask.astype(np.uint8) * 40), [40, 80, 120, 160, 200], []
    )
    np.testing.assert_array_equal(found, lines)


def test_a_mask_has_no_boundary_at_the_disc_a_gap_or_the_edge():
    columns = [
        [0, 0, 1, 2, 2, 0, 0, 0],
        [0, 9, 1, 2, 2, 9, 0, 0],
        [1, 1, 2, 2, 2, 2, 2, 2],
        [0, 1, 0, 0, 0, 2, 0, 0],
        [0, 0, 2, 2, 0, 0, 0, 0],
    ]
    page = Image.fromarray(np.array(columns, np.uint8).T)
    expected = [[2, 3, 5], [np.nan, 3, np.nan], [np.nan, 2, np.nan], [1, np.nan, 6], [2, 2, 4]]
    np.testing.assert_array_equal(mask_boundaries(page, [1, 2], [9]).T, expected)
    with pytest.raises(Unusable, match="does not list, such as 9"):
        mask_boundaries(page, [1, 2], [])
