"""The gateway's V2 route, its guards and its description of the deployments."""

import datetime as dt
import http.client
import io
import json
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from support.forks import cli
from support.gateways import Gateway
from support.models import THIS_PYTHON, X, save_onnx, save_pyfunc, scale_graph
from support.servers import eventually, free_port

from mlflow_triton import embedded
from mlflow_triton.runtime import routing

pytestmark = pytest.mark.core

TOKEN = "open sesame"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
EXAMPLE = pd.DataFrame({"x": [1.5], "city": ["Oslo"], "at": [dt.datetime(2024, 1, 2, 3)]})
BODY = """
if model_input["city"][0] == "raise":
    open(os.path.join(os.path.dirname(mlflow.__file__), "missing.bin"))
return model_input.assign(x=model_input["x"] * params["scale"], day=model_input["at"].dt.day.fillna(0).astype(int))
"""


def tensor(name, datatype, data, content_type=None):
    """As MLServer 1.7's codecs write one."""
    parameters = {"parameters": {"content_type": content_type}} if content_type else {}
    return {"name": name, "shape": [len(data), 1], "datatype": datatype, **parameters, "data": data}


def frame_request(city, at):
    return {"parameters": {"content_type": "pd"}, "inputs": [tensor("x", "FP64", [1.5, None]), city, at]}


@pytest.fixture(scope="module")
def gateway(triton, client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    columns = [ColSpec("double", "x"), ColSpec("string", "city"), ColSpec("datetime", "at")]
    signature = ModelSignature(Schema(columns), params=ParamSchema([ParamSpec("scale", "double", 1.0)]))
    client.create_deployment(
        "front", save_pyfunc(folder, BODY, signature=signature, input_example=EXAMPLE), config=THIS_PYTHON
    )
    client.create_deployment(
        "front-onnx", save_onnx(folder, scale_graph(2), input_example=X), config={"show_example": False}
    )
    flags = ["--model", "front", "--max-body-mb", "1"]
    with Gateway(triton.address, *flags, env={"MLFLOW_TRITON_GATEWAY_TOKEN": TOKEN}) as gateway:
        yield gateway


@pytest.mark.parametrize(
    ("city", "at"),
    [
        (
            tensor("city", "BYTES", ["007", None], "str"),
            tensor("at", "BYTES", ["2024-01-02T03:00:00", None], "datetime"),
        ),
        (
            tensor("city", "BYTES", ['"007"', "null"], "pd_json"),
            tensor("at", "BYTES", ["2024-01-02 03:00", None], "str"),
        ),
        (tensor("city", "BYTES", ["007", None]), tensor("at", "BYTES", ['"2024-01-02T03:00:00"', "null"], "pd_json")),
    ],
)
def test_v2_takes_a_frame_with_nulls_and_dates(gateway, client, city, at):
    request = frame_request(city, at)
    request.update(id="mine", parameters={"content_type": "pd", "scale": 2.0})
    reply = gateway.post("/v2/models/front/infer", json=request, headers=AUTHORIZED)
    assert reply.json() == {
        "model_name": "front",
        "id": "mine",
        "parameters": {"content_type": "pd"},
        "outputs": [
            tensor("x", "FP64", [3.0, None], "np"),
            tensor("city", "BYTES", ['"007"', "null"], "pd_json"),
            tensor("at", "BYTES", ["2024-01-02T03:00:00", None], "datetime"),
            tensor("day", "INT64", [2, 0], "np"),
        ],
    }
    assert reply.headers["X-MLflow-Release"] == client.get_deployment("front")["release"]
    assert reply.headers["X-Request-Id"] == "mine"


@pytest.mark.parametrize("given", ["\ud800", "x" * 1000, "two\nlines"], ids=["half a character", "long", "lines"])
def test_a_v2_id_that_is_no_request_id_is_only_echoed(gateway, given):
    request = {"id": given, "inputs": [{"name": "INPUT0", "shape": [1, 4], "datatype": "FP32", "data": X.tolist()}]}
    reply = gateway.post("/v2/models/front-onnx/infer", json=request, headers={**AUTHORIZED, "X-Request-Id": "mine"})
    assert (reply.json()["id"], reply.headers["X-Request-Id"]) == (given, "mine")


def test_a_caller_cannot_steer_a_rollouts_router(gateway):
    steering = {routing.CANDIDATE_ONLY: True}
    entry = {"name": "INPUT0", "shape": [1, 4], "datatype": "FP32", "data": X.tolist()}
    requests = {
        "/v2/models/front-onnx/infer": {"inputs": [entry], "parameters": steering},
        "/serving-endpoints/front-onnx/invocations": {"inputs": X.tolist(), "params": steering},
    }
    for path, request in requests.items():
        reply = gateway.post(path, json=request, headers=AUTHORIZED)
        assert reply.status_code == 400
        assert "are reserved" in reply.text


@pytest.mark.slow
def test_each_request_is_read_by_the_signature_of_the_release_that_answers(gateway, client, name, tmp_path):
    def deploy(action, kind):
        path = save_pyfunc(tmp_path, "return model_input", signature=ModelSignature(Schema([ColSpec(kind, "x")])))
        return action(name, path, config=THIS_PYTHON)["release"]

    def echo(value):
        request = {"dataframe_records": [{"x": value}]}
        return gateway.post(f"/serving-endpoints/{name}/invocations", json=request, headers=AUTHORIZED)

    def replies_across_update(kind, value):
        with ThreadPoolExecutor() as pool:
            update = pool.submit(deploy, client.update_deployment, kind)
            replies = []
            while not update.done():
                replies.append(echo(value))
                time.sleep(0.05)
        return [each for each in replies if each.headers.get("X-MLflow-Release") == update.result()] + [echo(value)]

    deploy(client.create_deployment, "float")
    for kind, value in (("double", 0.1), ("string", "a")):
        for reply in replies_across_update(kind, value):
            assert reply.json() == {"predictions": [{"x": value}]}


@pytest.mark.parametrize("name", ["INPUT0", "input-0"])
def test_v2_takes_a_tensor(gateway, name):
    request = {"inputs": [{"name": name, "shape": [1, 4], "datatype": "FP32", "data": X.tolist()}]}
    (output,) = gateway.post("/v2/models/front-onnx/infer", json=request, headers=AUTHORIZED).json()["outputs"]
    assert output["name"] == "OUTPUT0"
    assert np.reshape(output["data"], output["shape"]).tolist() == (2 * X).tolist()


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (None, "no V2 inference request"),
        ([], "at least one input"),
        ([{**tensor("x", "FP64", [1]), "shape": [10**12, 1]}], "do not fill the shape"),
        ([{**tensor("x", "FP64", []), "shape": [10**8, 0]}], "rows without values"),
        ([{**tensor("x", "FP64", []), "shape": [10**8, -1]}], "rows without values"),
        ([tensor("x", "REAL", [1])], "unknown datatype 'REAL'"),
        ([tensor("x", "FP64", [1]), tensor("city", "BYTES", ["a", "b"])], "different numbers of rows"),
        ([tensor("x", "FP64", [1]), tensor("at", "BYTES", ["soon"])], "ISO 8601"),
        ([tensor("x", "FP64", [1])], "missing inputs"),
    ],
)
def test_v2_refuses_with_the_reason(gateway, inputs, reason):
    reply = gateway.post("/v2/models/front/infer", json={"inputs": inputs}, headers=AUTHORIZED)
    assert reply.status_code == 400
    assert reason in reply.json()["error"]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Basic {TOKEN}"}])
def test_without_the_token_only_the_probes_and_the_empty_page_answer(gateway, headers):
    posts = ["/invocations", "/serving-endpoints/front/invocations", "/v2/models/front/infer", "/v1/responses"]
    assert {gateway.post(path, json={}, headers=headers).status_code for path in posts} == {401}
    assert {gateway.get(path, headers=headers).status_code for path in ("/v1/models", "/openapi.json")} == {401}
    assert {gateway.get(path, headers=headers).status_code for path in ("/ping", "/health", "/docs")} == {200}


@pytest.mark.parametrize(
    "path",
    [
        "/v2/repository/models/front/unload",
        "/v2/repository/index",
        "/v2/models/..%2Frepository%2Fmodels%2Ffront%2Funload%3F/infer",
        "/v2/models/.mlflow-triton.front.candidate/infer",
        "/serving-endpoints/no-such-model/invocations",
    ],
)
def test_no_other_route_of_tritons_is_reached(gateway, client, path):
    reply = gateway.post(path, json={}, headers=AUTHORIZED)
    assert reply.status_code == 404
    assert "127.0.0.1" not in reply.text
    assert client.get_deployment("front")["state"] == "READY"


def test_it_listens_on_loopback(gateway):
    listening = [
        each.laddr for each in psutil.Process(gateway.process.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", gateway.port)]


def test_a_models_failure_has_no_traceback_and_no_path_and_the_servers_log_has_both(gateway, triton):
    request = {"dataframe_records": [{"x": 1, "city": "raise", "at": "2024-01-01"}]}
    reply = gateway.post("/invocations", json=request, headers=AUTHORIZED)
    assert (
        reply.json()["message"] == "The model raised FileNotFoundError: [Errno 2] No such file or directory: '<path>'"
    )
    eventually(lambda: f"request '{reply.headers['X-Request-Id']}': Traceback" in triton.log.read_text())


def test_a_large_body_is_refused_before_it_is_sent(gateway):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=60)
    connection.request("POST", "/invocations", headers={**AUTHORIZED, "Content-Length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_large_body_without_a_length_is_refused(gateway):
    assert gateway.post("/invocations", data=iter([b" " * 2**20, b"{}"]), headers=AUTHORIZED).status_code == 413


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize("path", ["/invocations", "/v2/models/front/infer", "/v1/chat/completions"])
def test_deep_nesting_is_refused(gateway, path, depth):
    body = '{"inputs": ' + "[" * depth + "]" * depth + "}"
    reply = gateway.post(path, data=body, headers={**AUTHORIZED, "Content-Type": "application/json"})
    assert reply.status_code == 400
    assert "nested more than 100 levels" in reply.text


def parquet_of_one_repeated_text():
    file = io.BytesIO()
    column = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 100_000])
    pyarrow.parquet.write_table(pa.table({"city": column}), file, store_schema=False)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", lambda: json.dumps({"dataframe_records": [{str(n): 1} for n in range(30_000)]})),
        ("application/json", lambda: json.dumps({"inputs": ["x" * 400_000, *[""] * 100_000]})),
        ("application/json", lambda: json.dumps({"instances": [{str(n): 1} for n in range(30_000)]})),
        ("application/json", lambda: json.dumps({"inputs": {"x": [1] * 100_000, **dict.fromkeys(range(30_000), 1)}})),
        ("text/csv", lambda: "," * 100_000 + "\n1" * 100_000),
        ("text/csv", lambda: " \r" + "," * 100_000 + "\r1" * 100_000),
        ("text/csv", lambda: "x\n" + '"\n",' * 100_000 + "\n1" * 100_000),
        ("application/vnd.apache.parquet", parquet_of_one_repeated_text),
    ],
    ids=["records", "texts", "instances", "scalars", "csv", "csv with returns", "csv with quotes", "parquet"],
)
def test_a_small_body_that_would_fill_the_memory_is_refused(gateway, content_type, body):
    reply = gateway.post("/invocations", data=body(), headers={**AUTHORIZED, "Content-Type": content_type})
    assert reply.status_code in (400, 413)
    assert "2 GiB" in reply.text or "may expand to" in reply.text


def test_the_described_example_is_ready_to_send(gateway):
    paths = gateway.get("/openapi.json", headers=AUTHORIZED).json()["paths"]
    described = paths["/serving-endpoints/front/invocations"]["post"]["requestBody"]["content"]["application/json"]
    assert described["schema"]["properties"]["dataframe_records"]["items"]["required"] == ["x", "city", "at"]
    assert (
        gateway.post("/invocations", json=described["example"], headers=AUTHORIZED).json()["predictions"][0]["day"] == 2
    )
    assert (
        "example"
        not in paths["/serving-endpoints/front-onnx/invocations"]["post"]["requestBody"]["content"]["application/json"]
    )


@pytest.mark.extended
def test_the_page_sends_the_example_in_a_browser(gateway):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(f"{gateway.url}/docs")
        page.get_by_label("The gateway's token").fill(TOKEN)
        page.keyboard.press("Enter")
        for name, answer in (("front", '"day": 2'), ("front-onnx", '"OUTPUT0"')):
            operation = page.locator(
                ".opblock", has=page.locator(f"[data-path='/serving-endpoints/{name}/invocations']")
            )
            operation.locator(".opblock-summary-method").click()
            operation.get_by_role("button", name="Execute").click()
            expect(operation.locator(".live-responses-table")).to_contain_text(answer, timeout=60_000)
    assert all(url.startswith((gateway.url, "data:")) for url in requested)


@pytest.mark.slow
def test_with_triton_down_it_answers_503_and_names_no_address():
    with Gateway(f"127.0.0.1:{free_port()}") as gateway:
        replies = [gateway.get("/ping"), gateway.get("/v1/models"), gateway.post("/v2/models/m/infer", json={})]
        assert "--model NAME" in gateway.post("/invocations", json={}).text
    assert [each.status_code for each in replies] == [503] * 3
    assert not any("127.0.0.1" in each.text for each in replies)


@pytest.mark.slow
def test_its_threads_share_a_core_and_the_embedded_server_that_it_starts_again_gets_them_all(tmp_path):
    try:
        with Gateway(None, env={"MLFLOW_TRITON_HOME": str(tmp_path)}) as gateway:
            eventually(lambda: len(os.sched_getaffinity(gateway.process.pid)) == 1)
            embedded.stop(tmp_path)
            assert gateway.post("/v2/models/m/infer", json={}).status_code == 404
            assert os.sched_getaffinity(embedded.running(tmp_path).pid) == os.sched_getaffinity(0)
    finally:
        embedded.stop(tmp_path)


def test_a_port_that_is_taken_is_a_short_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("mlflow-triton", "gateway", "--listen", f":{taken.getsockname()[1]}", check=False)
    assert done.returncode == 1
    assert "Give a free HOST:PORT" in done.stderr
