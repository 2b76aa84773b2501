"""What every transport must do.

Each row of `SCHEMES` needs a fixture `<scheme>_site` here, which leads to a real Triton with the model `echo`.
A row is held to everything, unless one of the three sets below names it.
"""

import contextlib
import json
import multiprocessing
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import trustme
from support import clouds
from support.models import assert_same, write_files
from support.proxy import proxy
from support.servers import Triton, eventually
from support.zoo import model

from mlflow_triton.errors import InvalidInput, ModelFailed, NoMetadata, NotFound, TimedOut
from mlflow_triton.settings import Settings
from mlflow_triton.transports import connect, tensors
from mlflow_triton.transports.addresses import parse_address
from mlflow_triton.transports.protocol import Request, SharedMemoryTransport, probe_control
from mlflow_triton.transports.regions import Region
from mlflow_triton.transports.schemes import SCHEMES, require_control

WITHOUT_CONTROL = {"sagemaker", "vertex"}
WITHOUT_SHARED_MEMORY = {"sagemaker", "vertex"}
WITHOUT_METADATA = {"sagemaker"}

WAIT = -1
FAIL = -2
ECHO = f"""
import os
if inputs['in_x'][0] == {WAIT}:
    gate = inputs['in_s'][0].decode()
    open(gate + '.reached', 'a').write('x')
    while not os.path.exists(gate): time.sleep(0.02)
if inputs['in_x'][0] == {FAIL}:
    raise ValueError('not today')
outputs = {{'out_x': inputs['in_x'], 'out_s': inputs['in_s']}}
"""
INPUTS = {"in_x": ("FP32", [-1]), "in_s": ("BYTES", [-1])}
OUTPUTS = {"out_x": ("FP32", [-1]), "out_s": ("BYTES", [-1])}


class Site(NamedTuple):
    address: str
    settings: Settings
    port: int
    """The port to which the transport connects."""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("repository"), model("echo", ECHO, INPUTS, OUTPUTS))


@pytest.fixture(scope="module")
def server(repository):
    with Triton(repository) as triton:
        yield triton


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder


@pytest.fixture(scope="module")
def http_site(server):
    return Site(f"http://{server.address}", Settings(), server.port)


@pytest.fixture(scope="module")
def dns_site(server):
    return Site(f"dns://localhost:{server.port}", Settings(), server.port)


@pytest.fixture(scope="module")
def https_site(server, certificates):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificates / "server.pem")
    with proxy(server.address, tls=context) as front:
        yield Site(f"https://{front.address}", Settings(ca_cert=certificates / "ca.pem"), front.server_port)


@pytest.fixture(scope="module")
def grpc_site(server):
    return Site(server.grpc_address, Settings(), server.port + 1)


@pytest.fixture(scope="module")
def grpcs_site(repository, certificates):
    pem = certificates / "server.pem"
    with Triton(repository, "--grpc-use-ssl=true", f"--grpc-server-cert={pem}", f"--grpc-server-key={pem}") as triton:
        port = triton.port + 1
        yield Site(f"grpcs://127.0.0.1:{port}", Settings(ca_cert=certificates / "ca.pem"), port)


# Triton's own front ends for the clouds listen on every address, so only test_clouds.py uses them, in a namespace.
# Here the gateways lead to its HTTP port.
def forward_to_http(request, route):
    json_size = request.headers.get("Content-Type", "").partition("json-header-size=")[2]
    if json_size:
        request.headers["Inference-Header-Content-Length"] = json_size
    request.command = "POST" if request.body else "GET"
    return request.forward(route)


@pytest.fixture(scope="module")
def sagemaker_site(server):
    def forward(request):
        status, body, headers = forward_to_http(request, "/v2/models/echo/infer")
        json_size = headers.get("Inference-Header-Content-Length", "")
        binary = f"application/vnd.sagemaker-triton.binary+json;json-header-size={json_size}"
        return status, body, {"Content-Type": binary if json_size else "application/json"}

    with clouds.sagemaker(server.address, forward) as gateway:
        yield Site(clouds.SAGEMAKER, Settings(), gateway.server_port)


@pytest.fixture(scope="module")
def vertex_site(server, tmp_path_factory):
    def forward(request):
        return forward_to_http(request, f"/{request.headers['X-Vertex-Ai-Triton-Redirect']}")

    with clouds.vertex(server.address, forward, tmp_path_factory.mktemp("vertex")) as gateway:
        yield Site(clouds.VERTEX, Settings(), gateway.server_port)


@pytest.fixture
def site(request, scheme):
    return request.getfixturevalue(f"{scheme}_site")


@pytest.fixture
def transport(site):
    with contextlib.closing(connect(parse_address(site.address), site.settings)) as opened:
        yield opened


@pytest.fixture
def gate(tmp_path):
    """The file for which the model waits, when it is sent WAIT and this path."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def each_of(schemes):
    return pytest.mark.parametrize("scheme", sorted(schemes))


def request_for(number, text=b"text", timeout_s=30, model="echo", **options):
    inputs = [
        tensors.from_array("in_x", "FP32", np.array([number], np.float32)),
        tensors.from_array("in_s", "BYTES", np.array([text], object)),
    ]
    return Request(model, inputs, timeout_s, **options)


def echo(transport, number, text=b"text", **options):
    return transport.infer(request_for(number, text, **options))["out_x"].array.item()


def connections_to(port):
    return {each.laddr for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port}


@each_of(SCHEMES)
class TestInference:
    def test_its_address_reads_as_it_was_written(self, transport, site):
        assert str(transport.address) == site.address

    def test_numbers_come_back_exactly(self, transport):
        assert_same(transport.infer(request_for(0.1))["out_x"].array, np.array([0.1], np.float32))

    def test_bytes_come_back_exactly(self, transport):
        assert transport.infer(request_for(0, b"\xff\0"))["out_s"].array.tolist() == [b"\xff\0"]

    def test_an_output_may_be_written_to(self, transport):
        assert transport.infer(request_for(0))["out_x"].array.flags.writeable

    def test_only_the_named_outputs_come_back(self, transport):
        assert list(transport.infer(request_for(0, outputs={"out_s": {}}))) == ["out_s"]

    def test_it_has_a_limit_for_a_body(self, transport):
        assert transport.max_body_bytes >= 1_000_000

    def test_a_server_that_is_up_is_ready(self, transport):
        assert transport.ready() is True

    def test_tritons_refusal_is_invalid_input(self, transport):
        with pytest.raises(InvalidInput, match="nothing"):
            echo(transport, 0, outputs={"nothing": {}})

    def test_a_models_error_is_model_failed(self, transport):
        with pytest.raises(ModelFailed, match="not today"):
            echo(transport, FAIL)

    def test_a_call_that_times_out_is_not_repeated(self, transport, gate):
        echo(transport, 0)  # connecting must not use up the timeout
        with pytest.raises(TimedOut):
            echo(transport, WAIT, bytes(gate), timeout_s=1)
        gate.touch()
        assert echo(transport, 3) == 3  # and the late reply is not taken for this one
        assert gate.with_suffix(".reached").read_text() == "x"

    def test_threads_get_their_own_replies(self, transport):
        echo(transport, 0)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(echo, [transport] * 40, range(40))) == list(range(40))

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_forked_child_and_its_parent_get_their_own_replies(self, transport):
        def own_replies(numbers):
            assert [echo(transport, number) for number in numbers] == list(numbers)

        echo(transport, 0)
        child = multiprocessing.get_context("fork").Process(target=own_replies, args=[range(100, 110)], daemon=True)
        child.start()
        own_replies(range(10))
        child.join(60)
        assert child.exitcode == 0

    def test_close_leaves_no_connection(self, transport, site):
        before = connections_to(site.port)
        echo(transport, 0)
        assert connections_to(site.port) - before
        transport.close()
        eventually(lambda: connections_to(site.port) <= before, 10)

    def test_a_call_after_close_connects_again(self, transport):
        echo(transport, 0)
        transport.close()
        assert echo(transport, 1) == 1

    def test_close_lets_a_call_in_progress_end(self, transport, gate):
        with ThreadPoolExecutor() as pool:
            call = pool.submit(echo, transport, WAIT, bytes(gate))
            eventually(gate.with_suffix(".reached").exists)
            transport.close()
            gate.touch()
        assert call.result() == WAIT


@each_of(SCHEMES.keys() - WITHOUT_METADATA)
class TestMetadata:
    def test_the_config_is_tritons(self, transport):
        assert transport.config("echo")["backend"] == "python"

    def test_the_metadata_names_the_inputs(self, transport):
        assert {entry["name"] for entry in transport.metadata("echo", "1")["inputs"]} == set(INPUTS)

    @pytest.mark.parametrize("question", ["config", "metadata"])
    def test_an_unknown_model_has_none(self, transport, question):
        with pytest.raises(NotFound):
            getattr(transport, question)("nothing")

    def test_an_unknown_model_cannot_be_called(self, transport):
        with pytest.raises(NotFound):
            echo(transport, 0, model="nothing")


@each_of(WITHOUT_METADATA)
@pytest.mark.parametrize("question", ["config", "metadata"])
def test_a_transport_without_metadata_says_so(transport, question):
    with pytest.raises(NoMetadata):
        getattr(transport, question)("echo")


def ensemble_of_echo(name):
    """A config that loads at once."""
    step = {
        "model_name": "echo",
        "model_version": -1,
        "input_map": {"in_x": "in_x", "in_s": "in_s"},
        "output_map": {"out_x": "out_x"},
    }
    config = {
        "name": name,
        "platform": "ensemble",
        "input": [
            {"name": "in_x", "data_type": "TYPE_FP32", "dims": [-1]},
            {"name": "in_s", "data_type": "TYPE_STRING", "dims": [-1]},
        ],
        "output": [{"name": "out_x", "data_type": "TYPE_FP32", "dims": [-1]}],
        "ensemble_scheduling": {"step": [step]},
    }
    return json.dumps(config)


@each_of(SCHEMES.keys() - WITHOUT_CONTROL)
class TestControl:
    @pytest.fixture
    def control(self, transport):
        return require_control(transport)

    def test_the_server_names_its_version(self, control):
        assert re.match(r"\d+\.\d+", control.server_metadata()["version"])

    def test_the_index_has_each_models_state(self, control):
        assert [entry["state"] for entry in control.index() if entry["name"] == "echo"] == ["READY"]

    def test_a_model_loads_from_the_config_and_files_that_are_sent(self, control, name):
        control.load(name, ensemble_of_echo(name), {"7/file": b"\xff"}, 30)
        assert echo(control, 2, model=name, version="7") == 2

    def test_an_unloaded_model_is_not_found(self, control, name):
        control.load(name, ensemble_of_echo(name), {"1/file": b"\xff"}, 30)
        control.unload(name, 30)
        with pytest.raises(NotFound):
            control.config(name)

    def test_the_probe_changes_nothing(self, control):
        probe_control(control, 30)
        assert echo(control, 2) == 2


@each_of(WITHOUT_CONTROL)
def test_a_transport_without_control_names_the_tools_that_have_it(transport, scheme):
    with pytest.raises(NoMetadata, match=f"with {SCHEMES[scheme].platform}'s own tools"):
        require_control(transport)


@each_of(SCHEMES.keys() - WITHOUT_SHARED_MEMORY)
class TestSharedMemory:
    @pytest.fixture
    def region(self, transport):
        region = Region(4096)
        transport.register_region(region.name, region.size, 30)
        yield region
        transport.unregister_region(region.name, 30)
        region.remove()

    def test_an_input_is_read_from_a_region(self, transport, region):
        region.bytes.view(np.float32)[0] = 5
        request = request_for(0)
        request.inputs[0].region = region.slot(0, 4)
        assert transport.infer(request)["out_x"].array.item() == 5

    def test_an_output_is_written_to_a_region(self, transport, region):
        outputs = transport.infer(request_for(5, outputs={"out_x": region.slot(0, 4)}))
        assert outputs["out_x"].array is None
        assert region.bytes.view(np.float32)[0] == 5

    def test_an_unregistered_region_is_refused_by_its_name(self, transport, region):
        transport.unregister_region(region.name, 30)
        with pytest.raises(NotFound, match=region.name):
            transport.infer(request_for(5, outputs={"out_x": region.slot(0, 4)}))


@each_of(WITHOUT_SHARED_MEMORY)
def test_a_transport_without_shared_memory_is_not_offered_any(transport):
    assert not isinstance(transport, SharedMemoryTransport)
