"""While the embedded server loads a model, its client shows the phase that the load has reached."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow.deployments import get_deploy_client
from support.models import THIS_PYTHON, save_pyfunc
from support.servers import eventually

from mlflow_triton import embedded


@pytest.fixture
def local_client(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRITON_HOME", str(tmp_path / "home"))
    yield get_deploy_client("triton:/local")
    embedded.stop(tmp_path / "home")


@pytest.mark.slow
def test_the_phase_of_a_slow_load_reaches_the_user(local_client, tmp_path, caplog):
    hold = tmp_path / "hold"
    path = save_pyfunc(tmp_path, "return 1", load=f"while os.path.exists({str(hold)!r}): time.sleep(0.05)")
    hold.touch()
    with ThreadPoolExecutor() as pool:
        deployed = pool.submit(local_client.create_deployment, "m", path, config=THIS_PYTHON)
        try:
            eventually(lambda: deployed.done() or "loading the model" in caplog.text, 300)
        finally:
            hold.unlink()
        deployed.result()
    assert any(line.startswith("Loading 'm' at ") and ": loading the model (" in line for line in caplog.messages)
