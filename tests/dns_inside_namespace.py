"""Run by test_dns.py, where it may mount a hosts file over this machine's."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.hosts_file import HostsFile
from support.models import THIS_PYTHON, factor_of, gated_worker, scaler
from support.servers import Triton, environment, eventually, free_port
from support.stores import traffic

from mlflow_triton import sync
from mlflow_triton.batch import transform
from mlflow_triton.errors import Unavailable

NAME = "replicas.test"
NOBODY = "127.0.0.9"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("fleet"), free_port(3)
    hosts = HostsFile(folder)
    for place, file in hosts.files.items():
        subprocess.run(["mount", "--bind", file, place], check=True)
    with contextlib.ExitStack() as stack:
        servers = [Triton(folder / "models", host=f"127.0.0.{number}", port=port) for number in (2, 3, 4)]
        for server in servers:
            stack.enter_context(server)
        url = f"dns://{NAME}:{port}"
        stack.enter_context(environment(**{**servers[0].env, "TRITON_URL": url}))
        yield SimpleNamespace(
            servers=servers,
            client=lambda: servers[0].client(url),
            publish=lambda *listed: hosts.set(NAME, [getattr(each, "host", each) for each in listed]),
        )


def factors(servers, name):
    return [factor_of(server.client(), name) for server in servers]


def answered(server, name):
    return server.client().server().replicas[0].statistics(10, name)[0]["inference_count"]


def test_a_change_reaches_each_address_and_status_lists_them(fleet, name, tmp_path):
    fleet.publish(*fleet.servers)
    for factor in (1, 2):
        fleet.client().deploy(scaler(tmp_path, "onnx", factor)[0], name)
    assert factors(fleet.servers, name) == [2, 2, 2]
    listed = [each["address"] for each in fleet.client().get_deployment(name)["replicas"]]
    assert listed == [f"http://{server.address}" for server in fleet.servers]


def test_calls_follow_the_addresses_and_none_fails(fleet, name, tmp_path):
    first, second, third = fleet.servers
    fleet.publish(*fleet.servers)
    fleet.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    fleet.publish(first)
    with traffic(fleet.client(), name):
        eventually(lambda: answered(first, name) > 20)
        assert answered(second, name) == 0
        fleet.publish(second, third, NOBODY)
        eventually(lambda: answered(second, name) > 20 and answered(third, name) > 20)
        before = answered(first, name)
        eventually(lambda: answered(second, name) > 60)
        assert answered(first, name) == before


def test_a_call_finds_the_new_address_when_its_only_one_has_died(fleet, name, tmp_path):
    fleet.publish(*fleet.servers)
    fleet.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    client = fleet.client()
    fleet.publish(NOBODY)
    with pytest.raises(Unavailable, match=NOBODY):
        factor_of(client, name)
    fleet.publish(fleet.servers[0])
    assert factor_of(client, name) == 1


def test_a_name_without_an_address_is_an_outage_that_names_it(fleet, name, tmp_path):
    fleet.publish()
    with pytest.raises(Unavailable, match=f"dns://{NAME}:.* has no address now"):
        fleet.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    with pytest.raises(Unavailable, match="has no address now"):
        factor_of(fleet.client(), name)


def test_each_change_goes_ahead_without_an_address_that_is_down(fleet, name, tmp_path):
    fleet.publish("127.0.0.1", *fleet.servers, NOBODY)
    for factor in (1, 2):
        fleet.client().deploy(scaler(tmp_path, "onnx", factor)[0], name)
    assert factors(fleet.servers, name) == [2, 2, 2]
    fleet.client().delete_deployment(name)
    assert not (fleet.servers[0].repository / name).exists()


def test_a_replica_that_starts_during_a_change_ends_on_its_release_and_one_that_stops_is_passed_over(
    fleet, name, tmp_path
):
    first, second, third = fleet.servers
    third.stop()
    model = gated_worker(tmp_path, tmp_path / "gate", 2)
    fleet.publish(first, second)
    fleet.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(fleet.client().update_deployment, name, model, config=THIS_PYTHON)
        try:
            eventually((tmp_path / "gate.reached").exists)
            second.stop()
            third.start()
            fleet.publish(*fleet.servers)
        finally:
            (tmp_path / "gate").touch()
        update.result()
    second.start()
    assert factors(fleet.servers, name) == [2, 2, 2]


@pytest.mark.parametrize("kind", ["onnx", "configured"])
def test_sync_catches_up_a_replica_whose_address_came_after_the_change(fleet, name, tmp_path, kind):
    file = tmp_path / "sync.yaml"
    fleet.publish(*fleet.servers[:2])
    for factor in (1, 2):
        file.write_text(f"deployments: {{{name}: {scaler(tmp_path, kind, factor)[0]}}}")
        sync.run_once(file)
        if factor == 1:
            fleet.servers[2].restart()
    fleet.publish(*fleet.servers)
    assert [result.action for result in (*sync.run_once(file), *sync.run_once(file))] == ["reload", "none"]
    assert factors(fleet.servers, name) == [2, 2, 2]


def test_a_transform_scores_through_the_name(fleet, name, tmp_path):
    fleet.publish(*fleet.servers, NOBODY)
    fleet.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    (tmp_path / "rows.csv").write_text("1,2,3,4\n" * 3)
    (file,) = transform(name, tmp_path / "rows.csv", tmp_path / "out").files
    assert file.rows == 3
