from pathlib import Path

import pytest
from support import write_files

from hpc_retina.ingest.config import IngestSettings
from hpc_retina.ingest.label_tables import find_tables
from hpc_retina.ingest.matching import make_catalogue
from hpc_retina.ingest.recipes import load_recipe
from hpc_retina.ingest.sources import list_sources


@pytest.fixture
def catalogued(tmp_path):
    """The catalogue of empty files with these names, as `ingest` makes it before it opens any."""

    def run(names, *tables, files=None, dataset=None, **flags):
        source = write_files(tmp_path / "in", dict.fromkeys(names, b"") | (files or {}))
        given = {f"table{number}.csv": table for number, table in enumerate(tables)}
        paths = [Path(write_files(tmp_path, given), name) for name in given]
        settings = IngestSettings.check({"sources": source, "out": "unused", **flags})
        parts = [part.with_flags(settings.recipe_flags()) for part in load_recipe(dataset)]
        return make_catalogue(list_sources([source]), find_tables(paths, parts[0])[0], parts)

    return run


@pytest.fixture
def column(catalogued):
    """One column of such a catalogue, in the order of `names`."""

    def run(name, names, *tables, **options):
        labels = {i.entry.name: i.labels for i in catalogued(names, *tables, **options).items}
        return [labels[file].get(name) for file in names]

    return run
