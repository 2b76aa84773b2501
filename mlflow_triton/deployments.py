"""The plugin that MLflow loads for the target `triton`."""

from __future__ import annotations

import logging
import os
from collections import abc
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

from mlflow.deployments import BaseDeploymentClient
from typing_extensions import Self, Unpack

from . import lifecycle, options, rollouts
from .errors import InvalidInput, translated
from .inference import catalog, futures, images, json_requests
from .inference.call import Call, PredictOptions
from .inference.predictor import Predictor
from .inference.results import Outputs, Predictions
from .inference.sequences import Sequence
from .inference.spec import ModelSpec
from .inference.streams import Stream
from .lifecycle import plans, status
from .lifecycle.results import DeploymentResult, DeploymentStatus, HistoryEntry, Plan
from .lifecycle.target import Target
from .llm import endpoints
from .llm.endpoints import Endpoint
from .record import check_name
from .rollouts import RolloutStatus
from .session import Session, from_first_version
from .session import warn_of_rival_plugins as warn_of_rival_plugins
from .settings import Settings
from .transports import Server
from .transports.addresses import LOCAL_TARGET

log = logging.getLogger(__name__)
# No aliases such as dict[str, Any] here: on Python 3.10, MLflow trips over them.


class TritonPlugin(BaseDeploymentClient):
    """Deploys MLflow models to a Triton server, and calls them. `get_deploy_client("triton")` returns one.

    One client is safe in threads and after a fork. It can be pickled, and closes at the end of a `with` block.
    Every method raises `Unavailable` if the server cannot be reached, and `Denied` if it refuses access.

    Args:
        uri: The target: `triton`, `triton://ADDRESS`, or `triton:/local` for the embedded server.
        settings: The credentials, the repository and the defaults. Without it, they are read from the environment
            now. A pickle of the client holds only its address, its folders and the settings that you passed.

    Raises:
        InvalidInput: The target or a variable is not valid.
    """

    def __init__(self, uri: str = "triton", settings: Settings | None = None) -> None:
        super().__init__(uri)
        self._session = Session(uri, settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_session" not in state:
            self._session = from_first_version(state)

    @property
    def settings(self) -> Settings:
        """The settings that this client uses."""
        return self._session.settings

    def close(self) -> None:
        """Release the connections and the shared memory. The embedded server runs on, and a later call reconnects."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @translated
    def deploy(
        self,
        model_uri: str | os.PathLike[str],
        name: str | None = None,
        flavor: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> DeploymentResult:
        """Create a deployment, or update it if it exists.

        Args:
            model_uri: The model, such as `models:/NAME@ALIAS`, `runs:/ID/model` or a folder.
            name: The deployment. The default is the name of the registered model or of the folder.
            flavor: As for `create_deployment`.
            config: As for `create_deployment` and `update_deployment`.

        Returns:
            The live release.

        Raises:
            InvalidInput: No name was given, and the URI has none. It also raises what a create or an update does.
        """
        name = lifecycle.name_for(model_uri, name)
        return self._result(lifecycle.deploy(self.target(), name, model_uri, flavor, config))

    @translated
    def create_deployment(
        self,
        name: str,
        model_uri: str | os.PathLike[str],
        flavor: str | None = None,
        config: Mapping[str, Any] | None = None,
        endpoint: str | None = None,
    ) -> DeploymentResult:
        """Deploy a model, and return once it is live. A create that fails leaves nothing behind.

        Args:
            name: The deployment, which is also the model's name on the server.
            model_uri: The model, such as `models:/NAME@ALIAS`, `runs:/ID/model` or a folder.
            flavor: `onnx`, `triton` or one of the model's other flavors. It is detected by default.
            config: The deployment options. With `dry_run`, the plan is printed and returned.
            endpoint: It must be None, since each deployment is an endpoint of its own name.

        Returns:
            The live release.

        Raises:
            AlreadyExists: The name is taken.
            InvalidInput: The name, an option or the model is not valid.
            NotFound: There is no model at the URI.
            InvalidState: No repository is set, or the server does not load from it.
            LoadFailed: The model did not load, or it failed on its own input example.
            TimedOut: The load took longer than the option `timeout`.
        """
        name = _checked(name, endpoint, new=True)
        return self._result(lifecycle.create(self.target(), name, model_uri, flavor, config))

    @translated
    def update_deployment(
        self,
        name: str,
        model_uri: str | os.PathLike[str] | None = None,
        flavor: str | None = None,
        config: Mapping[str, Any] | None = None,
        endpoint: str | None = None,
    ) -> DeploymentResult:
        """Replace the model or change options. If that fails, the old release goes on serving.

        With the option `rollout`, this returns once the first stage is on. During a rollout, the defaults are those
        of its candidate, and an update to anything else aborts it.

        Args:
            name: The deployment.
            model_uri: The new model. The default is the live one, wherever its alias has gone since.
            flavor: The flavor. The default is the one asked for before, or else it is detected.
            config: The options to change. The others are kept, and None or an empty string resets one.
            endpoint: It must be None.

        Returns:
            The live release. `changed` is False if the model and the options were live already.

        Raises:
            NotFound: There is no such deployment, or no model at the URI.
            InvalidInput: An option or the model is not valid, or the requests cannot be split for a rollout.
            LoadFailed: The model did not load, or it failed on its own input example.
            TimedOut: The load took longer than the option `timeout`.
        """
        name = _checked(name, endpoint)
        return self._result(lifecycle.update(self.target(), name, model_uri, flavor, config))

    @translated
    def rollback_deployment(self, name: str, to: str | int | None = None) -> DeploymentResult:
        """Return to a kept release. This needs no registry.

        During a rollout, this aborts the rollout, and without `to` it does no more.

        Args:
            name: The deployment.
            to: A release's id, or its registry version as `3` or `models:/NAME/3`. The default is the release
                that was live before this one.

        Returns:
            The live release.

        Raises:
            NotFound: There is no such deployment, or it keeps no such release.
            InvalidInput: The deployment keeps that version number of two registered models.
            InvalidState: The release's kept files have been changed.
            LoadFailed: The release did not load. The live one goes on serving.
        """
        name = _checked(name)
        return self._result(lifecycle.rollback(self.target(), name, to))

    def _result(self, outcome: lifecycle.Outcome) -> DeploymentResult:
        self._session.forget(outcome.record.name)
        _print_plan(outcome.plan)
        if outcome.record.rollout and not outcome.plan:
            rollouts.report(self.target(), outcome.record.name)
        return outcome.result()

    @translated
    def rollout_status(self, name: str) -> RolloutStatus:
        """Report a deployment's running or latest rollout, with its figures. This takes no step.

        Args:
            name: The deployment.

        Raises:
            NotFound: There is no such deployment.
        """
        return rollouts.status(self.target(), _checked(name))

    @translated
    def advance_rollout(self, name: str) -> RolloutStatus:
        """Judge the running stage now, and take the step that follows: wait, go on, promote or abort.

        Args:
            name: The deployment. If it has no running rollout, nothing changes.

        Returns:
            The status after that step.

        Raises:
            NotFound: There is no such deployment.
        """
        return self._reported(rollouts.advance(self.target(), _checked(name)))

    @translated
    def promote_deployment(self, name: str) -> RolloutStatus:
        """Make the candidate of a running rollout live, and skip its remaining stages.

        Args:
            name: The deployment.

        Raises:
            NotFound: There is no such deployment.
            InvalidState: It has no running rollout.
            LoadFailed: The candidate did not load under the deployment's name. The rollout goes on.
        """
        return self._reported(rollouts.promote(self.target(), _checked(name)))

    def _reported(self, status: RolloutStatus) -> RolloutStatus:
        self._session.forget(status["name"])
        if status["state"] in ("none", "running"):
            return status
        return {**status, "run_id": rollouts.report(self.target(), status["name"])}

    @translated
    def delete_deployment(
        self, name: str, config: Mapping[str, Any] | None = None, endpoint: str | None = None
    ) -> Plan | None:
        """Unload the model, and remove its files and its history. A missing deployment is no error.

        Args:
            name: The deployment.
            config: The options `timeout` and `dry_run`.
            endpoint: It must be None.

        Returns:
            The plan in a dry run, and otherwise None.

        Raises:
            InvalidState: The model is a step of a loaded ensemble.
        """
        name = _checked(name, endpoint)
        plan = lifecycle.delete(self.target(), name, config)
        _print_plan(plan)
        return plan

    @translated
    def get_deployment(self, name: str, endpoint: str | None = None) -> DeploymentStatus:
        """Report what is recorded for a deployment, and what each replica really serves.

        Args:
            name: The deployment.
            endpoint: It must be None.

        Raises:
            NotFound: There is no such deployment.
            InvalidState: Its record is damaged.
        """
        name = _checked(name, endpoint)
        return status.get(self.target(), name)

    @translated
    def list_deployments(self, endpoint: str | None = None) -> list[DeploymentStatus]:
        """Report every deployment of the repository, as `get_deployment` does, whether it serves or not.

        Args:
            endpoint: It must be None.
        """
        _refuse_endpoint(endpoint)
        return status.list_all(self.target())

    @translated
    def deployment_history(self, name: str) -> list[HistoryEntry]:
        """List the kept releases, the live one first, with who made each change and the attempts that failed.

        Args:
            name: The deployment.

        Raises:
            NotFound: There is no such deployment.
        """
        name = _checked(name)
        return status.history(self.target(), name)

    @translated
    def predict(
        self,
        deployment_name: str | None = None,
        inputs: Any = None,
        endpoint: str | None = None,
        *,
        df: Any = None,
        params: Mapping[str, Any] | None = None,
        model_version: str | int | None = None,
        outputs: str | abc.Sequence[str] | None = None,
        top_k: int | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int | None = None,
        headers: Mapping[str, str] | None = None,
        query_params: Mapping[str, Any] | None = None,
        compression: Literal["gzip", "deflate"] | None = None,
        binary: bool = True,
        model_uri: str | None = None,
    ) -> Predictions | Outputs:
        """Run a model. It can be any model on the server, and no repository is needed.

        Args:
            deployment_name: The model.
            inputs: For a pyfunc model, whatever its own `predict` takes. For any other, a DataFrame, an array or a
                dict of arrays.
            endpoint: The model, in place of `deployment_name`. A language model then takes and gives OpenAI's forms.
                A dict in this position is taken as `params`, as in pyfunc's `predict`.
            df: The name of `inputs` in NVIDIA's plugin.
            params: A pyfunc model's params, or another model's request parameters.
            model_version: Triton's version number. The default is the latest.
            outputs: The output tensors to return. The default is all of them.
            top_k: Return the best classes of each output tensor, each with its score, index and label.
            request_id: The id that the request has on the server.
            timeout: The seconds to wait for each request, with its retries. The default is that of the settings.
            priority: The request's level in a model with priority queues, where 1 is the highest.
            headers: More headers for this call.
            query_params: Query parameters for this call, over HTTP.
            compression: How to compress the request and the reply.
            binary: Whether tensors go as bytes. Set it to False for a proxy that passes only JSON.
            model_uri: For SageMaker, which has no metadata, the MLflow model that gives the types.

        Returns:
            `Predictions` from a pyfunc model, and `Outputs` from any other. By `endpoint`, a language model's reply
            is not under the key `predictions`.

        Raises:
            InvalidInput: The data or an argument does not fit the model.
            NotFound: The server does not serve the model.
            ModelFailed: The model raised an exception, died or hung.
            TimedOut: No answer came in time.
        """
        if isinstance(endpoint, dict) and params is None:
            endpoint, params = None, endpoint
        name = _one_name(deployment_name, endpoint)
        if (inputs is None) == (df is None):
            raise InvalidInput("Pass the data once, as inputs= or as df=.")
        call = Call(params, outputs, top_k, request_id, timeout, priority, headers, query_params, compression, binary)
        file = json_requests.file_behind_mlflow_command(inputs)

        def run(predictor: Predictor) -> Predictions | Outputs:
            if file is not None:
                return predictor.predict(*json_requests.read(file, predictor.describe()))
            data = df if inputs is None else inputs
            return predictor.run(data, call) if endpoint is None else endpoints.predict(predictor, data, call)

        return self._session.with_predictor(name, run, model_version, model_uri)

    @translated
    def predict_stream(
        self,
        deployment_name: str | None = None,
        inputs: Any = None,
        endpoint: str | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
        query_params: Mapping[str, Any] | None = None,
    ) -> Stream:
        """Yield what a pyfunc model's own `predict_stream` yields, each chunk as it is made.

        Args:
            deployment_name: The model.
            inputs: Whatever its own `predict_stream` takes.
            endpoint: The model, in place of `deployment_name`. An agent then takes `messages`, and gives the chunks
                of a chat completion. A dict in this position is taken as `params`.
            params: The model's params.
            request_id: The id that the request has in the server's logs and in its trace.
            timeout: The seconds to wait for each chunk. The default is that of the settings.
            headers: More headers for this call.
            query_params: Query parameters for this call, over HTTP.

        Returns:
            An iterator. Closing it stops the model. Reading it raises what `predict` raises.

        Raises:
            CannotStream: The model has no `predict_stream`. For an agent, that shows only at the first chunk.
            NotFound: The server does not serve the model.
        """
        if isinstance(endpoint, dict) and params is None:
            endpoint, params = None, endpoint
        if inputs is None:
            raise InvalidInput("Pass the data as inputs=.")
        call = Call(params, request_id=request_id, timeout=timeout, headers=headers, query_params=query_params)
        stream = Predictor.stream if endpoint is None else endpoints.stream
        return self._session.with_predictor(
            _one_name(deployment_name, endpoint), lambda each: stream(each, inputs, call)
        )

    @translated
    def get_endpoint(self, endpoint: str) -> Endpoint:
        """Describe a deployment as the endpoint of its own name. No repository is needed.

        Args:
            endpoint: The deployment.

        Raises:
            NotFound: The server does not serve it.
        """
        return endpoints.endpoint_of(self.describe(endpoint))

    @translated
    def list_endpoints(self) -> list[Endpoint]:
        """Describe every model that the server has loaded, as `get_endpoint` does."""
        return [endpoints.endpoint_of(model) for model in catalog.served(self.server())]

    def predict_async(
        self,
        deployment_name: str | None = None,
        inputs: Any = None,
        endpoint: str | None = None,
        *,
        df: Any = None,
        **options: Unpack[PredictOptions],
    ) -> futures.AwaitableFuture[Predictions | Outputs]:
        """Run `predict` in the background, with the same arguments.

        Returns:
            A future. Call its `result()`, or await it. Either raises what `predict` raises.
        """
        return futures.submit(lambda: self.predict(deployment_name, inputs, endpoint, df=df, **options))

    @translated
    def predict_images(
        self,
        name: str,
        sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        scaling: str = "none",
        **options: Unpack[PredictOptions],
    ) -> dict[str, Any]:
        """Run a model on image files, which are resized and laid out as its config asks.

        Args:
            name: The model.
            sources: An image file or a folder of them, or a list of such.
            scaling: How to scale the pixels: `none`, `inception`, `vgg` or `imagenet`.
            **options: The keyword arguments of `predict`.

        Returns:
            Each file's row of the answer, by its path.

        Raises:
            NotFound: A path is missing, or a folder holds no images.
            InvalidInput: A file is no readable image, or the model takes none.
            InvalidState: Pillow is not installed.
        """
        paths = images.find([sources] if isinstance(sources, (str, os.PathLike)) else sources)
        version, model_uri = options.pop("model_version", None), options.pop("model_uri", None)

        def run(predictor: Predictor) -> dict[str, Any]:
            return {str(path): row for path, row in images.predict(predictor, paths, scaling, **options)}

        return self._session.with_predictor(name, run, version, model_uri)

    @translated
    def sequence(self, name: str, sequence_id: int | str | None = None, **options: Unpack[PredictOptions]) -> Sequence:
        """Open a sequence of a stateful model, for a `with` block.

        Args:
            name: The model.
            sequence_id: The sequence's id. The default is a random one of the type that the model takes.
            **options: The keyword arguments of `predict`, for every step.

        Raises:
            InvalidInput: The model takes no sequences, or the id is 0 or empty.
        """
        version, model_uri = options.pop("model_version", None), options.pop("model_uri", None)
        return self._session.with_predictor(
            name, lambda model: Sequence(model, sequence_id, **options), version, model_uri
        )

    @translated
    def describe(self, name: str) -> ModelSpec:
        """Ask the server what a model takes and gives.

        Args:
            name: The model.

        Raises:
            NotFound: The server does not serve it.
        """
        return self._session.with_predictor(name, lambda predictor: predictor.describe(refresh=True))

    def explain(self, deployment_name: str | None = None, df: Any = None, endpoint: str | None = None) -> NoReturn:
        """Raise `InvalidInput`, since Triton gives no explanations."""
        raise InvalidInput("Triton gives no explanations. Deploy the explainer as a model, and call predict.")

    @translated
    def predictor(self, name: str, model_version: str | int | None = None, model_uri: str | None = None) -> Predictor:
        """Return the cached caller of one model, an internal object. The arguments are those of `predict`."""
        return self._session.predictor(name, model_version, model_uri)

    def server(self) -> Server:
        """Return the target's replicas, an internal object. This starts `triton:/local` if it is not running."""
        return self._session.server()

    def target(self) -> Target:
        """Return the server together with its model repository, an internal object."""
        return self._session.target()

    def portable_target(self) -> str:
        """Return this target with its addresses spelt out, for processes that have another environment."""
        return self._session.portable_target()


def _print_plan(plan: Plan | None) -> None:
    if plan:  # `mlflow deployments` shows nothing of what we return but the name and the flavor
        print(plans.as_text(plan))


def _refuse_endpoint(endpoint: str | None) -> None:
    if endpoint is not None:
        raise InvalidInput("Each deployment is an endpoint of its own name. Choose the server with the target.")


def _one_name(deployment: str | None, endpoint: str | None) -> str:
    if deployment and endpoint is not None and deployment != endpoint:
        _refuse_endpoint(endpoint)
    return deployment or endpoint or ""


def _checked(name: object, endpoint: str | None = None, new: bool = False) -> str:
    _refuse_endpoint(endpoint)
    return check_name(name, ours=new)


@translated
def run_local(
    name: str, model_uri: str, flavor: str | None = None, config: Mapping[str, Any] | None = None
) -> DeploymentResult:
    """Deploy to the embedded server, which goes on running in the background. It is `deploy` on `triton:/local`."""
    with TritonPlugin(LOCAL_TARGET) as client:
        result = client.deploy(model_uri, check_name(name), flavor, config)
        address = client.server().replicas[0].address
    log.info("Call it with the target %s, or at %s/v2/models/%s.", LOCAL_TARGET, address, name)
    return result


def target_help() -> str:
    """Return the text of `mlflow deployments help -t triton`."""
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
