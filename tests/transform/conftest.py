import pytest
from support.models import write_files

from mlflow_triton import transform


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(zoo, tmp_path, out):
    """Adds files to the input folder, and scores that folder into `out`."""

    def run(name, files, target=f"triton://{zoo.address}", **options):
        return transform(name, write_files(tmp_path / "in", files), out, target=target, **options)

    return run
