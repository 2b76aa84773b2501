"""The device options on a server without a GPU. unit/test_instance_groups.py reads the configs that they give."""

import pytest
from sklearn.linear_model import LinearRegression
from support.forks import cli
from support.models import THIS_PYTHON, save_onnx, save_sklearn, scale_graph

from mlflow_triton.errors import LoadFailed


def test_gpus_on_the_command_line(triton, name, tmp_path):
    words = ["create", "-t", "triton", "--name", name, "-m", save_onnx(tmp_path, scale_graph(2))]
    done = cli("mlflow", "deployments", *words, "-C", "gpus=0,1", "-C", "dry_run=true", env=triton.env)
    assert "gpus: [0, 1]" in done.stdout


@pytest.fixture(scope="module")
def cpu_flavor(client, tmp_path_factory):
    path = save_sklearn(tmp_path_factory.mktemp("cpu_flavor"), LinearRegression().fit([[1], [2]], [1, 2]))
    return client.create_deployment("cpu_flavor", path, config=THIS_PYTHON)["name"]


def test_a_cpu_flavor_stores_no_device(client, cpu_flavor):
    assert client.get_deployment(cpu_flavor)["options"] == THIS_PYTHON


def test_an_update_to_the_default_device_changes_nothing(client, cpu_flavor):
    assert not client.update_deployment(cpu_flavor, config={"gpus": "", "architecture": "", "device": "auto"})[
        "changed"
    ]


def test_a_gpu_that_the_server_lacks_is_refused(client, name, tmp_path):
    with pytest.raises(LoadFailed, match="unsupported gpu id 99"):
        client.create_deployment(name, save_onnx(tmp_path, scale_graph(2)), config={"gpus": 99})
