"""Which kept release `rollback --to` means."""

import pytest

from mlflow_triton.errors import InvalidInput, NotFound
from mlflow_triton.lifecycle import releases
from mlflow_triton.record import Record, Release


def record_of(*kept):
    """Each release is an id, a registered model and its version."""
    entries = [
        Release(
            id=id, mlflow_model_uri="", flavor="onnx", resolved_uri=f"models:/{name}/{number}", model_version=number
        )
        for id, name, number in kept
    ]
    return Record(name="churn", triton_model_path="", releases=entries)


RECORD = record_of(
    ("r5-e", "a", "12"), ("r4-found", "a", "7"), ("r3-c", "a", "7"), ("r2-b", "a", "7"), ("r1-a", "a", "2")
)


@pytest.mark.parametrize("wanted", ["r1-a", "2", 2, "v2", " 02 ", "models:/a/2"])
def test_each_way_to_name_a_release(wanted):
    assert releases.find(RECORD, wanted).id == "r1-a"


def test_a_version_means_its_latest_release_that_nobody_has_edited():
    assert releases.find(RECORD, 7).id == "r3-c"


@pytest.mark.parametrize("wanted", ["9", "r9-z", "models:/b/2", "models:/a@champion", ""])
def test_an_unknown_release_lists_those_that_are_kept(wanted):
    with pytest.raises(NotFound, match=r"r5-e \(models:/a/12\)"):
        releases.find(RECORD, wanted)


def test_a_version_of_two_registered_models_is_ambiguous():
    with pytest.raises(InvalidInput, match="could mean models:/a/1 or models:/b/1"):
        releases.find(record_of(("r2-b", "b", "1"), ("r1-a", "a", "1")), 1)
