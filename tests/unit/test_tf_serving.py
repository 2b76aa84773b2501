"""TF Serving's settings and archives."""

import io
import tarfile

import pytest

from mlflow_triton.errors import InvalidInput
from mlflow_triton.layouts import tf_serving


def test_sagemakers_variables_map_onto_our_options(monkeypatch):
    monkeypatch.setenv("SAGEMAKER_TFS_NUM_BATCH_THREADS", "2")
    monkeypatch.setenv("SAGEMAKER_TFS_MAX_ENQUEUED_BATCHES", "10")
    monkeypatch.setenv("SAGEMAKER_TFS_INTER_OP_PARALLELISM", "3")
    monkeypatch.setenv("SAGEMAKER_TFS_INTRA_OP_PARALLELISM", "0")
    expected = {"max_batch_size": 8, "max_queue_size": 80, "instances": 2, "inter_op_threads": 3}
    assert tf_serving.deployment_options(None) == expected


def test_a_batching_file_overrides_the_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("SAGEMAKER_TFS_MAX_BATCH_SIZE", "4")
    monkeypatch.setenv("SAGEMAKER_TFS_BATCH_TIMEOUT_MICROS", "500")
    (tmp_path / "batching").write_text("max_batch_size { value: 16 }\nallowed_batch_sizes: 16")
    assert tf_serving.deployment_options(tmp_path / "batching") == {"max_batch_size": 16, "max_queue_delay_us": 500}


@pytest.mark.parametrize(
    ("path", "kind"), [("../out", tarfile.REGTYPE), ("{folder}/out", tarfile.REGTYPE), ("1", tarfile.SYMTYPE)]
)
def test_an_archive_cannot_write_outside(tmp_path, path, kind):
    entry = tarfile.TarInfo(path.format(folder=tmp_path))
    entry.type = kind
    entry.linkname = ".."
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(entry, io.BytesIO())
    with pytest.raises(InvalidInput, match="is a link or leads outside"):
        tf_serving.unpack(tmp_path / "a.tar", tmp_path / "in")
    assert [each.name for each in tmp_path.iterdir()] == ["a.tar"]
