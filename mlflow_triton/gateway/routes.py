"""The gateway's routes. Each request is read on the event loop, and answered on a thread by the one prediction path."""

from __future__ import annotations

import asyncio
import functools
import hmac
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import mlflow
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from .. import listening
from ..errors import InvalidInput, TritonError
from ..inference import catalog
from ..inference.call import Call
from ..inference.predictor import Predictor
from ..inference.results import dumps
from ..inference.spec import ModelSpec
from ..llm import LanguageModel, Task, task_of
from ..session import Session
from . import bodies, deployments, docs, invocations, refusals, v2
from .events import EventStream
from .refusals import Refusal

T = TypeVar("T")
Handler = Callable[[Request, Call], Awaitable[Response]]
ErrorForm = Callable[[Refusal], tuple[int, dict[str, Any]]]

MAX_REQUESTS = 1024
PING_TIMEOUT_S = 3
RELEASE_HEADER = "X-MLflow-Release"
ID_HEADER = "X-Request-Id"
OPENAI_ROUTES = {
    "/v1/chat/completions": Task.CHAT,
    "/v1/completions": Task.COMPLETIONS,
    "/v1/embeddings": Task.EMBEDDINGS,
    "/v1/responses": Task.RESPONSES,
}


class Gateway:
    def __init__(self, session: Session, model: str | None, max_body_bytes: int) -> None:
        self._session = session
        self._model = model
        self._max_body_bytes = max_body_bytes
        self._token = (session.settings.gateway_token or "").encode()
        self._threads = ThreadPoolExecutor(MAX_REQUESTS)  # it starts them only as they are needed

    def application(self) -> FastAPI:
        """The routes are Starlette's plain ones, since FastAPI's would take longer than a small model does."""
        application = listening.new_application()

        def add(method: str, path: str, handler: Handler, is_open: bool = False) -> None:
            guarded = functools.partial(self._answer, handler, _error_form(path), is_open)
            application.router.add_route(path, guarded, [method])

        if self._model:
            add("POST", "/invocations", self._invocations)
        add("POST", "/serving-endpoints/{name}/invocations", self._invocations)
        add("POST", "/v2/models/{name}/infer", self._infer)
        for path, form in OPENAI_ROUTES.items():
            add("POST", path, functools.partial(self._openai, form))
        add("GET", "/v1/models", self._models)
        add("GET", "/v1/models/{name}", self._one_model)
        add("GET", "/openapi.json", self._openapi)
        add("GET", "/ping", self._ping, is_open=True)
        add("GET", "/health", self._ping, is_open=True)
        add("GET", "/version", _version, is_open=True)
        docs.add_page(application)
        application.add_exception_handler(HTTPException, _no_such_route)
        return application

    async def _answer(self, handler: Handler, form: ErrorForm, is_open: bool, request: Request) -> Response:
        given = request.headers.get(ID_HEADER, "")
        # Not os.urandom, which lets go of the GIL.
        call = Call(request_id=given if bodies.REQUEST_ID.fullmatch(given) else random.randbytes(12).hex())
        try:
            if self._token and not is_open:
                self._check_token(request)
            response = await handler(request, call)
        except ClientDisconnect:
            response = Response(status_code=400)
        except Exception as error:
            response = _refused(refusals.of(error, str(call.request_id)), form)
        response.raw_headers.append((ID_HEADER.lower().encode(), str(call.request_id).encode()))
        return response

    def _check_token(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), self._token):
            raise Refusal(401, "The gateway needs its token, in the header Authorization: Bearer TOKEN.")

    def _in_thread(self, action: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, action, *arguments)

    def _with_predictor(self, name: str, action: Callable[[Predictor], T]) -> Awaitable[T]:
        return self._in_thread(deployments.call, self._session, name, action)

    async def _predict(self, name: str, answer: Callable[[Predictor], deployments.Answer]) -> Response:
        return _json(*await self._in_thread(deployments.predict, self._session, name, answer))

    async def _invocations(self, request: Request, call: Call) -> Response:
        body = await bodies.read(request, self._max_body_bytes)
        content_type = request.headers.get("content-type", "")
        name = request.path_params.get("name") or str(self._model)
        return await self._predict(name, lambda model: invocations.answer(model, content_type, body, call))

    async def _infer(self, request: Request, call: Call) -> Response:
        if "inference-header-content-length" in request.headers:
            raise Refusal(415, "The gateway takes only JSON. Send binary tensors to Triton itself.")
        body = await bodies.read(request, self._max_body_bytes)
        return await self._predict(request.path_params["name"], lambda model: v2.answer(model, body, call))

    async def _openai(self, form: Task, request: Request, call: Call) -> Response:
        body = await self._in_thread(bodies.json_object, await bodies.read(request, self._max_body_bytes))
        name = body.get("model") or self._model
        if not isinstance(name, str):
            raise InvalidInput("The request lacks 'model', the name of the deployment.")

        def whole(predictor: Predictor) -> tuple[str, str | None]:
            model = LanguageModel(predictor, form, body, call)
            return dumps(model.whole()), model.release

        if body.get("stream") is not True or form is Task.EMBEDDINGS:
            return await self._predict(name, whole)

        stream = EventStream(form is Task.RESPONSES, str(call.request_id), self._in_thread)
        opening = self._with_predictor(name, lambda predictor: stream.open(LanguageModel(predictor, form, body, call)))
        if release := await stream.begin(request, opening):
            stream.headers[RELEASE_HEADER] = release
        return stream

    def _served(self) -> list[ModelSpec]:
        return catalog.served(self._session.server())

    async def _models(self, request: Request, call: Call) -> Response:
        models = [_model_entry(each) for each in await self._in_thread(self._served) if task_of(each)]
        return _json(dumps({"object": "list", "data": models}))

    async def _one_model(self, request: Request, call: Call) -> Response:
        model = await self._with_predictor(request.path_params["name"], Predictor.describe)
        return _json(dumps(_model_entry(model)), model.release)

    async def _openapi(self, request: Request, call: Call) -> Response:
        models = await self._in_thread(self._served)
        return _json(dumps(docs.openapi(models, self._model, needs_token=bool(self._token))))

    async def _ping(self, request: Request, call: Call) -> Response:
        try:
            await self._in_thread(self._check_server)
        except TritonError:
            raise Refusal(
                503, f"{self._model!r} is not served." if self._model else "Triton does not answer."
            ) from None
        return _json("\n")

    def _check_server(self) -> None:
        """Any answer will do without a model: Triton reports not ready whenever it loads a new name."""
        if self._model:
            self._session.predictor(self._model).describe(refresh=True, timeout_s=PING_TIMEOUT_S)
        else:
            self._session.server().call(lambda replica: replica.ready(PING_TIMEOUT_S), deadline=0)


async def _version(request: Request, call: Call) -> Response:
    return _json(mlflow.__version__)  # as `mlflow models serve` answers


def _model_entry(model: ModelSpec) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "mlflow-triton"}


def _json(text: str, release: str | None = None) -> Response:
    return Response(text, headers={RELEASE_HEADER: release} if release else None, media_type="application/json")


def _error_form(path: str) -> ErrorForm:
    if path.startswith("/v1/"):
        return Refusal.for_openai
    return Refusal.for_v2 if path.startswith("/v2/") else Refusal.for_mlflow


def _refused(refusal: Refusal, form: ErrorForm) -> Response:
    status, body = form(refusal)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return Response(dumps(body), status, headers, "application/json")


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.url.path
    hint = " Start the gateway with --model NAME to have it." if path == "/invocations" else " /docs lists the routes."
    message = "There is no such route." + hint if error.status_code == 404 else f"{error.detail}."
    response = _refused(Refusal(error.status_code, message), _error_form(path))
    response.headers.update(error.headers or {})
    return response
