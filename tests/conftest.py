import os

OUTER = dict(os.environ)
for variable in list(os.environ):
    if variable.startswith(("TRITON_", "AWS_", "MLFLOW_TRACKING", "MLFLOW_REGISTRY")):
        del os.environ[variable]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    MLFLOW_DISABLE_TELEMETRY="true",
)

import uuid

import hypothesis
import mlflow
import pytest
from support.models import THIS_PYTHON, write_files
from support.servers import BIN, Elsewhere, Service, Triton, free_port
from support.stores import Bucket, Disk
from support.zoo import ZOO

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


LONG_ON_S3 = ("test_releases", "test_released_version")
SLOWEST = ("test_releases", "test_interruptions", "test_sync", "test_native_backends", "test_compile")


def pytest_addoption(parser):
    parser.addoption("--server", action="store_true", help="Share the server at TRITON_URL and TRITON_MODEL_REPO.")


def pytest_configure(config):
    if config.getoption("--server"):
        THIS_PYTHON.clear()  # that server builds its own environments


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a module's servers stay on one worker, and the longest groups start first."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.stem + "_s3" * ("[s3" in item.name)))
        if item.path.stem == "test_interruptions" or (item.path.stem in LONG_ON_S3 and "[s3" in item.name):
            item.add_marker(pytest.mark.extended)
    items.sort(key=lambda item: (*SLOWEST, item.path.stem).index(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    os.environ["MLFLOW_TRITON_HOME"] = str(folder / "home")
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("tests", str(folder / "artifacts")))
    return mlflow.MlflowClient()


@pytest.fixture(scope="session")
def triton(request, tmp_path_factory):
    """The server that most tests share."""
    if request.config.getoption("--server"):
        with Elsewhere(OUTER["TRITON_URL"], OUTER["TRITON_MODEL_REPO"]) as server:
            yield server
        return
    with Triton(tmp_path_factory.mktemp("repository")) as server:
        yield server


@pytest.fixture(scope="session")
def client(triton):
    return triton.client()


@pytest.fixture
def name():
    """An unused name on the shared server. It stays deployed: each unload would cost over a second."""
    return f"m{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def s3_endpoint():
    """moto's server, unless TEST_S3_ENDPOINT names another that takes the dummy credentials."""
    if os.environ.get("TEST_S3_ENDPOINT"):
        yield os.environ["TEST_S3_ENDPOINT"]
        return
    port = free_port()
    with Service([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], f"http://127.0.0.1:{port}/moto-api/"):
        yield f"http://127.0.0.1:{port}"


def _site(request, tmp_path_factory):
    """A server of its own, with its repository as `store`."""
    if request.param == "disk":
        store = Disk(tmp_path_factory.mktemp("site"))
    else:
        store = Bucket(request.getfixturevalue("s3_endpoint"))
    with Triton(store.address) as server:
        server.store = store
        yield server


site = pytest.fixture(_site, scope="module", params=["disk", "s3"], name="site")
new_site = pytest.fixture(_site, params=["disk", "s3"], name="new_site")  # Triton lists a full bucket slowly


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    with Triton(
        write_files(tmp_path_factory.mktemp("zoo"), ZOO),
        "--http-header-forward-pattern=x-.*",
        "--grpc-header-forward-pattern=x-.*",
    ) as server:
        yield server


@pytest.fixture(scope="session", params=["http", "grpc"])
def caller(request, zoo):
    """A client of the zoo, over each protocol."""
    return zoo.client(zoo.address if request.param == "http" else zoo.grpc_address)
