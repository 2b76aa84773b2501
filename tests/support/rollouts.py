"""Models that misbehave on demand, and ways to take them through a rollout."""

import numpy as np
import tritonclient.grpc
import tritonclient.http

from .models import X, factor_of, python_backend, save_bundle, scale_config
from .servers import eventually

# The tests share two busy cores, on which two equal models can differ in time by any factor.
GATES = {"min_requests": 10, "max_slowdown": 1e6}


def staged(stages, **options):
    return {"rollout": stages, **GATES, **options}


def quick(parent, factor, before="", extra="", version=1, spoilt_by=""):
    """A scaling model that loads in a moment. It does not load once the file `spoilt_by` exists.

    `before` runs first in each request, where `x` is its first number.
    """
    body = f"x = inputs['INPUT0'].flat[0]\n{before}\noutputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}"
    config = scale_config(backend="python", extra=extra)
    code = f"import os\nassert not os.path.exists('{spoilt_by}')\n{python_backend(body)}"
    return save_bundle(parent, {"config.pbtxt": config, f"{version}/model.py": code})


def failing(condition="True", code="INTERNAL"):
    """For `before`."""
    return (
        f"if {condition}: return pb.InferenceResponse(error=pb.TritonError('no such customer', pb.TritonError.{code}))"
    )


def waiting_for(gate):
    """For `before`: it hangs until that file exists."""
    return f"while not os.path.exists('{gate}'): time.sleep(0.02)"


def factors(client, name, count):
    return [factor_of(client, name) for _ in range(count)]


def plain_client(server, protocol):
    """NVIDIA's own client, as a function from a model's name and its inputs to the reply."""
    module = getattr(tritonclient, protocol)
    client = module.InferenceServerClient(f"127.0.0.1:{server.port + (protocol == 'grpc')}")

    def infer(name, arrays=None, outputs=(), **options):
        inputs = []
        for key, array in (arrays or {"INPUT0": X}).items():
            inputs.append(module.InferInput(key, array.shape, tritonclient.utils.np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(np.ascontiguousarray(array))
        wanted = [module.InferRequestedOutput(each) for each in outputs] or None
        return client.infer(name, inputs, outputs=wanted, **options)

    infer.client = client
    return infer


def figures_at(client, name, requests):
    """The figures, once the candidate has seen so many requests."""
    return eventually(lambda: (found := client.rollout_status(name)["figures"])["requests"] >= requests and found)


def run_to_its_end(client, name, call=None):
    """Send requests and advance. Returns the last status."""

    def step():
        for _ in range(GATES["min_requests"]):
            call() if call else factor_of(client, name)
        status = client.advance_rollout(name)
        return status["state"] != "running" and status

    return eventually(step, 300)


def loaded_models(server, name):
    """Those that have the deployment's name in theirs. The index would leave out one whose folder has gone."""
    return sorted(each["name"] for each in server.client().server().replicas[0].statistics(60) if name in each["name"])


def leftovers(paths):
    """Those of a deployment's paths that belong to a rollout."""
    return [
        path for path in paths if any(word in path for word in (".live", ".candidate", "mlflow_rollout", "pending"))
    ]
