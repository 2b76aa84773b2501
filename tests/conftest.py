"""The servers that tests share, and how tests are spread over workers.

The fixtures import what they need themselves. Importing MLflow takes seconds, which neither the process that starts
the workers nor a unit test should have to wait for.
"""

import collections
import os
import uuid

import hypothesis
import pytest

OUTER = dict(os.environ)
for variable in OUTER:
    if variable.startswith(("TRITON_", "AWS_", "MLFLOW_TRACKING", "MLFLOW_REGISTRY")):
        del os.environ[variable]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",  # else a trace with token counts fetches prices
    # Idle threads would spin on the cores that other tests need, as after each import of NumPy.
    OPENBLAS_THREAD_TIMEOUT="20",
    OMP_WAIT_POLICY="passive",
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--server", action="store_true", help="Share the server at TRITON_URL and TRITON_MODEL_REPO.")


def pytest_configure(config):
    if config.getoption("--server"):
        from support.models import THIS_PYTHON

        THIS_PYTHON.clear()  # that server builds its own environments


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay on one worker, since they share fixtures. Files that are likely to take long go first."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.stem))
    yield  # pytest drops the tests that are not selected, and orders the rest by their fixtures
    early = {item.path for item in items if item.get_closest_marker("starts_early")}
    deployments = collections.Counter(item.path for item in items if "name" in item.fixturenames)
    items.sort(key=lambda item: (item.path not in early, -deployments[item.path], item.path))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests away from the user's own embedded server."""
    os.environ["MLFLOW_TRITON_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session", autouse=True)
def registry(tmp_path_factory):
    import mlflow

    folder = tmp_path_factory.mktemp("mlflow")
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("tests", str(folder / "artifacts")))
    return mlflow.MlflowClient()


@pytest.fixture(scope="session")
def own_servers():
    return []


@pytest.fixture(scope="module", autouse=True)
def without_leftovers(own_servers):
    """A whole run's deployments would take over 24 GB. A file's are deleted together, since each takes a second."""
    yield
    for server in own_servers:
        server.delete_deployments()


@pytest.fixture(scope="session")
def triton(request, tmp_path_factory, own_servers):
    """The server that most tests share."""
    from support.servers import Elsewhere, Triton

    if request.config.getoption("--server"):
        server = Elsewhere(OUTER["TRITON_URL"], OUTER["TRITON_MODEL_REPO"])
    else:
        server = Triton(tmp_path_factory.mktemp("repository"))
        own_servers.append(server)
    with server:
        yield server


@pytest.fixture(scope="session")
def client(triton):
    return triton.client()


@pytest.fixture
def name():
    """An unused name on the shared server. It stays deployed until the file's last test."""
    return f"m{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def s3_endpoint():
    """moto's server, unless TEST_S3_ENDPOINT names another that takes the dummy credentials."""
    from support.servers import moto_server

    if os.environ.get("TEST_S3_ENDPOINT"):
        yield os.environ["TEST_S3_ENDPOINT"]
        return
    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture(
    scope="module",
    params=["disk", pytest.param("s3", marks=[pytest.mark.extended, pytest.mark.xdist_group("s3")])],
)
def site(request):
    """A server for one file, with its repository as `store`. `make test-all` repeats the tests on S3."""
    from support.stores import open_site

    with open_site(request, request.param) as server:
        yield server


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A server with the hand-placed models of support/zoo.py."""
    from support.models import write_files
    from support.servers import Triton
    from support.zoo import ZOO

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
