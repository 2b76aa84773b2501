"""What every engine must do. Its test file imports this class, and names the engine in the module fixture `engine`."""

import pytest

from mlflow_triton import transform
from mlflow_triton.errors import InvalidInput


class TestEngine:
    def test_it_scores_every_row(self, transformed):
        assert transformed.by_engine.summary.rows == 244

    def test_it_writes_what_the_local_engine_writes(self, transformed):
        assert len(transformed.by_engine.outputs) == 5
        assert transformed.by_engine.outputs == transformed.locally.outputs

    def test_it_uses_every_replica(self, transformed):
        assert all(transformed.by_engine.headers)

    def test_its_tasks_use_the_given_settings(self, transformed):
        sent = {headers["Authorization"] for replica in transformed.by_engine.headers for headers in replica}
        assert sent == {"Bearer ours"}

    def test_it_reports_a_bad_record(self, engine, replicas, tmp_path):
        (tmp_path / "bad.csv").write_text("name,n\na,x\n")
        with pytest.raises(InvalidInput, match="bad.csv: At line 2"):
            transform("greeter", tmp_path / "bad.csv", tmp_path / "out", engine=engine, target=replicas.target)
