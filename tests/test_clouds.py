from support.namespaces import run_inside

from mlflow_triton.embedded import install


def test_sagemaker_and_vertex_ai_in_a_network_namespace(tmp_path):
    install.ensure("")  # there is no network inside
    assert "3 passed" in run_inside("--net", "clouds_inside_namespace.py", tmp_path)
