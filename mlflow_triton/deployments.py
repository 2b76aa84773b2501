"""The plugin that MLflow loads for the target `triton`."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from mlflow.deployments import BaseDeploymentClient

from . import embedded, lifecycle, options
from .errors import InvalidInput, InvalidState, Unavailable, translated
from .inference import futures, images, json_requests
from .inference.predictor import Predictor
from .inference.sequences import Sequence
from .inference.spec import ModelSpec
from .lifecycle import status
from .lifecycle.target import Target
from .record import check_name
from .repositories import Repository, open_repository
from .settings import Settings
from .transports import Server
from .transports.addresses import LOCAL_TARGET, address_text, parse_target

log = logging.getLogger(__name__)
T = TypeVar("T")  # no aliases such as dict[str, Any] here: on Python 3.10, MLflow trips over them


class TritonPlugin(BaseDeploymentClient):
    """Deploys MLflow models to a Triton server. One client is safe in threads and after a fork."""

    def __init__(self, uri: str = "triton", settings: Settings | None = None) -> None:
        super().__init__(uri)
        self.settings = settings or Settings()
        self._addresses = parse_target(uri, self.settings.url)
        self._spelt_out = f"triton://{address_text(uri, self.settings.url)}"
        self._repository, self._home = self.settings.model_repo, self.settings.home
        self._server: Server | None = None
        self._opened: tuple[int, Repository] | None = None
        self._predictors: dict[tuple[str, str, str | None], Predictor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_server": None, "_opened": None, "_predictors": {}}

    def server(self) -> Server:
        """The target's replicas. For `triton:/local`, this starts the server if it is not running."""
        warn_of_rival_plugins()
        addresses = embedded.with_key(self._home, self._addresses or [embedded.ensure_running(self._home).address])
        if self._server is None or self._server.replicas[0].address != addresses[0]:
            self._server, self._predictors = Server(addresses, self.settings), {}
        return self._server

    def target(self) -> Target:
        if self._addresses is None:
            repository = open_repository(str(embedded.repository(self._home)), self.settings)
            return Target(self.server(), repository, embedded.log_file(self._home))
        if not self._repository:
            raise InvalidState(
                "This needs the model repository. Set TRITON_MODEL_REPO to the folder or bucket that the server "
                f"reads, or use the target {LOCAL_TARGET}, which has its own."
            )
        if self._opened is None or self._opened[0] != os.getpid():  # boto3's connections must not cross a fork
            self._opened = os.getpid(), open_repository(self._repository, self.settings)
        return Target(self.server(), self._opened[1])

    def _result(self, outcome: lifecycle.Outcome) -> dict[str, Any]:
        live = outcome.record.live
        for predictor in list(self._predictors.values()):
            if predictor.name == outcome.record.name:
                predictor.forget()
        return {
            "name": outcome.record.name,
            "flavor": live.flavor,
            "release": live.id,
            "resolved_uri": live.resolved_uri,
            "changed": outcome.changed and not outcome.dry_run,
            "interface_changes": outcome.interface_changes,
        }

    @translated
    def create_deployment(
        self,
        name: str,
        model_uri: str,
        flavor: str | None = None,
        config: dict[str, Any] | None = None,
        endpoint: str | None = None,
    ) -> dict[str, Any]:
        """Deploy a model, and return once it is live. `target_help` lists the options of `config`."""
        name = _checked(name, endpoint, new=True)
        return self._result(lifecycle.create(self.target(), name, model_uri, flavor, config))

    @translated
    def update_deployment(
        self,
        name: str,
        model_uri: str | None = None,
        flavor: str | None = None,
        config: dict[str, Any] | None = None,
        endpoint: str | None = None,
    ) -> dict[str, Any]:
        """Replace the model or change options. If that fails, the old release goes on serving."""
        name = _checked(name, endpoint)
        return self._result(lifecycle.update(self.target(), name, model_uri, flavor, config))

    @translated
    def rollback_deployment(self, name: str, to: str | None = None) -> dict[str, Any]:
        """Return to the release that was live before this one, or to the release `to`."""
        name = _checked(name)
        return self._result(lifecycle.rollback(self.target(), name, to))

    @translated
    def delete_deployment(self, name: str, config: dict[str, Any] | None = None, endpoint: str | None = None) -> None:
        """Unload the model and remove its files and history. A missing deployment is no error."""
        name = _checked(name, endpoint)
        lifecycle.delete(self.target(), name, config)

    @translated
    def get_deployment(self, name: str, endpoint: str | None = None) -> dict[str, Any]:
        name = _checked(name, endpoint)
        return status.get(self.target(), name)

    @translated
    def list_deployments(self, endpoint: str | None = None) -> list[dict[str, Any]]:
        _refuse_endpoint(endpoint)
        return status.list_all(self.target())

    @translated
    def deployment_history(self, name: str) -> list[dict[str, Any]]:
        """The kept releases, the live one first."""
        name = _checked(name)
        return status.history(self.target(), name)

    @translated
    def predictor(self, name: str, model_version: str | int | None = None, model_uri: str | None = None) -> Predictor:
        """The cached caller of one model."""
        key = (name, "" if model_version is None else str(model_version), model_uri)
        found = self._predictors.get(key) if isinstance(name, str) else None
        if found is None:
            _checked(name)
            found = Predictor(self.server(), *key)
            self._predictors[key] = found
        return found

    def describe(self, name: str) -> ModelSpec:
        """What the server says now that a model takes and gives."""
        return self._with_predictor(name, {}, lambda predictor: predictor.describe(refresh=True))

    def portable_target(self) -> str:
        """This target with its addresses spelt out, for processes that lack our environment."""
        if self._addresses is None:
            return f"triton://{self.server().replicas[0].address}"
        return self._spelt_out

    def _with_predictor(self, name: str, options: dict[str, Any], action: Callable[[Predictor], T]) -> T:
        key = name, options.pop("model_version", None), options.pop("model_uri", None)
        predictor = self.predictor(*key)
        try:
            return action(predictor)
        except Unavailable:
            if self._addresses or self.server() is predictor.server:
                raise
        return action(self.predictor(*key))  # the embedded server has been started again

    @translated
    def predict(
        self,
        deployment_name: str | None = None,
        inputs: Any = None,
        endpoint: str | None = None,
        *,
        df: Any = None,
        params: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Run a model on `inputs`, which NVIDIA's plugin calls `df`.

        The options are model_version, outputs, top_k, request_id, timeout, priority, headers, query_params,
        compression, binary and model_uri.
        """
        if isinstance(endpoint, dict) and params is None:  # by position, as in pyfunc's predict(data, params)
            endpoint, params = None, endpoint
        _refuse_endpoint(endpoint)
        if (inputs is None) == (df is None):
            raise InvalidInput("Pass the data once, as inputs= or as df=.")
        file = json_requests.file_behind_mlflow_command(inputs)

        def run(predictor: Predictor) -> Any:
            if file is None:
                return predictor.predict(df if inputs is None else inputs, params, **options)
            return predictor.predict(*json_requests.read(file, predictor.describe()))

        return self._with_predictor(deployment_name or "", options, run)

    def predict_async(self, *arguments: Any, **options: Any) -> futures.AwaitableFuture:
        """`predict` in the background. Call `result()` on the future, or await it."""
        return futures.submit(lambda: self.predict(*arguments, **options))

    @translated
    def predict_images(self, name: str, sources: Any, scaling: str = "none", **options: Any) -> dict[str, Any]:
        """Run a model on image files, or folders of them. Returns each file's row of the answer, by path."""
        paths = images.find([sources] if isinstance(sources, (str, os.PathLike)) else sources)
        return self._with_predictor(
            name,
            options,
            lambda model: {str(path): row for path, row in images.predict(model, paths, scaling, **options)},
        )

    @translated
    def sequence(self, name: str, sequence_id: int | str | None = None, **options: Any) -> Sequence:
        """A context manager for the steps of a stateful model."""
        return self._with_predictor(name, options, lambda predictor: Sequence(predictor, sequence_id, **options))

    def explain(self, deployment_name: str | None = None, df: Any = None, endpoint: str | None = None) -> Any:
        raise InvalidInput("Triton gives no explanations. Deploy the explainer as a model, and call predict.")


def _refuse_endpoint(endpoint: str | None) -> None:
    if endpoint is not None:
        raise InvalidInput("Triton has no endpoints. Name the deployment, and choose the server with the target.")


def _checked(name: object, endpoint: str | None = None, new: bool = False) -> str:
    _refuse_endpoint(endpoint)
    return check_name(name, ours=new)


@functools.cache
def warn_of_rival_plugins() -> None:
    for entry in importlib.metadata.entry_points(group="mlflow.deployments", name="triton"):
        package = entry.dist.name if entry.dist else entry.value
        if entry.value != __name__ or package.replace("_", "-") != "mlflow-triton":
            log.warning(
                "The package %s also claims the target 'triton', and MLflow picks one of us without saying so. "
                "Run `pip uninstall %s`, then install mlflow-triton again.",
                *(package, package),
            )


@translated
def run_local(
    name: str, model_uri: str, flavor: str | None = None, config: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Deploy to the embedded server, which goes on running in the background."""
    client = TritonPlugin(LOCAL_TARGET)
    name = _checked(name, new=True)
    deploy = client.update_deployment if client.target().record(name) else client.create_deployment
    result = deploy(name, model_uri, flavor, config)
    address = client.server().replicas[0].address
    log.info("Call it with the target %s, or at %s/v2/models/%s.", LOCAL_TARGET, address, name)
    return result


def target_help() -> str:
    return f"""\
Deploy any MLflow model to NVIDIA's Triton Inference Server.

Targets (-t):
  triton              the server at TRITON_URL (default localhost:8000), reading TRITON_MODEL_REPO
  triton://ADDRESS    the server at ADDRESS, reading TRITON_MODEL_REPO
  triton:/local       an embedded server with its own repository, started when needed

An address is [http://|https://]host[:port][/prefix], grpc://host:port, grpcs://host:port,
sagemaker://ENDPOINT or vertex://projects/P/locations/L/endpoints/E. Commas separate replicas.
Loads go over gRPC, so as not to hold up HTTP callers. If its port is not the next one, add ?grpc=PORT.
TRITON_MODEL_REPO is a path, s3://bucket/prefix or s3://[http(s)://]host:port/bucket/prefix.
Predicting needs no repository.

Flavors (-f, detected if not given): onnx, triton (a ready-made model folder), and python_function,
which covers every other model.

Options (-C key=value). An update keeps those that it does not name; key= resets one.
{options.describe()}

`mlflow-triton --help` lists the commands that `mlflow deployments` lacks."""
