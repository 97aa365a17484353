import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real photographs, which may not be redistributed."""
    if not os.environ.get("HPC_RETINA_TEST_DATA"):
        pytest.skip("set HPC_RETINA_TEST_DATA to the folder of real images (docs/architecture.md)")
    return Path(os.environ["HPC_RETINA_TEST_DATA"])
