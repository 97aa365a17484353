import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpc_retina.errors import DamagedFile
from hpc_retina.store.row_files import RowFile
from hpc_retina.store.tensors import write_tensors

ROWS = torch.randn(9, 3, 2, generator=torch.Generator().manual_seed(0)).half()


@given(st.integers(0, 9), st.lists(st.integers(0, 8), min_size=1))
def test_rows_come_back_as_they_were_appended(cut, wanted):
    rows = RowFile.temporary((3, 2))
    rows.append(ROWS[:cut])
    rows.append(ROWS[cut:])
    assert torch.equal(torch.cat(list(rows.pieces())), ROWS)
    assert torch.equal(rows[torch.tensor([wanted])], ROWS[torch.tensor([wanted])])


def test_a_saved_file_is_the_one_that_safetensors_writes_and_damage_shows(tmp_path):
    write_tensors(whole := tmp_path / "whole", "screen", {"spectra": ROWS}, {"note": "é"})
    rows, header = RowFile.load(whole, "screen", "spectra")
    rows.save(pieces := tmp_path / "pieces", "screen", "spectra", {"note": header["note"]})
    assert pieces.read_bytes() == whole.read_bytes()
    for damaged in (whole.read_bytes()[:-2], whole.read_bytes()[:-2] + b"\xff\xff"):
        pieces.write_bytes(damaged)
        with pytest.raises(DamagedFile):
            RowFile.load(pieces, "screen", "spectra")
