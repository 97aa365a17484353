import pytest
from support import write_files

from hpc_retina import ingest


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Adds files to a folder and ingests it, with a patient key of its own."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(files, out="set", **options):
        return ingest(write_files(tmp_path / "in", files), out=tmp_path / out, **options)

    return run
