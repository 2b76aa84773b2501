"""The page /docs, and the OpenAPI document behind it, which describes each deployment from its signature."""

from __future__ import annotations

import html
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import fastapi_offline
from fastapi import FastAPI
from starlette.responses import FileResponse

from ..inference.spec import ModelSpec
from ..layouts import model_config
from ..llm import Task, task_of
from ..schema import DTYPES

Json = dict[str, Any]

_SWAGGER = Path(fastapi_offline.__file__).with_name("static")  # so that the page needs no other host
_FILES = {
    "/docs": Path(__file__).with_name("docs.html"),
    **{f"/docs/{name}": _SWAGGER / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
}
_SCALARS: dict[str, Json] = {
    "boolean": {"type": "boolean"},
    "integer": {"type": "integer", "format": "int32"},
    "long": {"type": "integer", "format": "int64"},
    "float": {"type": "number", "format": "float"},
    "double": {"type": "number", "format": "double"},
    "string": {"type": "string"},
    "binary": {"type": "string", "contentEncoding": "base64", "examples": ["AA=="]},
    "datetime": {"type": "string", "examples": ["2025-01-01T00:00:00"]},
}
_TENSOR_CELLS = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}
_CHAT = {"messages": [{"role": "user", "content": "Hello!"}]}
_OPENAI: dict[str, tuple[Json, tuple[Task, ...]]] = {
    "/v1/chat/completions": (_CHAT, tuple(task for task in Task if task.chats)),
    "/v1/responses": ({"input": "Hello!"}, tuple(task for task in Task if task.chats)),
    "/v1/completions": ({"prompt": "Once upon a time"}, (Task.COMPLETIONS,)),
    "/v1/embeddings": ({"input": ["Hello!"]}, (Task.EMBEDDINGS,)),
}


def add_page(application: FastAPI) -> None:
    """These hold nothing of the deployments, so they need no token."""
    for path, file in _FILES.items():
        application.router.add_route(path, lambda request, file=file: FileResponse(file), ["GET"])  # type: ignore[misc]


def openapi(models: list[ModelSpec], only: str | None, needs_token: bool) -> Json:
    paths: Json = {}
    for model in models:
        if model.name == only:
            paths["/invocations"] = {"post": _invocations(model)}
        paths[f"/serving-endpoints/{model.name}/invocations"] = {"post": _invocations(model)}
    for path, (example, tasks) in _OPENAI.items():
        if names := [model.name for model in models if task_of(model) in tasks]:
            examples = {name: {"value": {"model": name, **example, "stream": False}} for name in names}
            content = {"schema": _object({"model": {"type": "string", "enum": names}}, ["model"]), "examples": examples}
            paths[path] = {"post": _operation("OpenAI", "In OpenAI's form", content, {})}
    paths["/v1/models"] = {"get": _operation("OpenAI", "List the language models", None, {})}
    about = "Each deployment also takes CSV and Parquet, and the V2 protocol's JSON at /v2/models/NAME/infer."
    info = {
        "title": "mlflow-triton gateway",
        "version": importlib.metadata.version("mlflow-triton"),
        "description": about,
    }
    document: Json = {"openapi": "3.1.0", "info": info, "paths": paths}
    if needs_token:
        bearer = {"token": {"type": "http", "scheme": "bearer"}}
        document.update(components={"securitySchemes": bearer}, security=[{"token": []}])
    return document


def _operation(tag: str, summary: str, content: Json | None, reply: Json) -> Json:
    responses = {"200": {"description": "The answer", "content": {"application/json": {"schema": reply}}}}
    body = {"requestBody": {"required": True, "content": {"application/json": content}}} if content else {}
    return {"tags": [tag], "summary": summary, **body, "responses": responses}


def _invocations(model: ModelSpec) -> Json:
    outputs = model.signature.get("outputs", [])
    if task := task_of(model):
        request = _row(model.signature.get("inputs", []))
        reply = _row(outputs)
    else:
        request = _request(model)
        reply = _object({"predictions": _values(outputs)}, ["predictions"])
    content: Json = {"schema": request}
    if example := model_config.parameter(model.config, model_config.EXAMPLE):
        content["example"] = json.loads(example)
    elif task:
        content["example"] = (
            _CHAT if task.key == "messages" else {task.key: _CHAT["messages"] if task.chats else "Hello!"}
        )
    summary = f"Release {model.release}" if model.release else "Predict"
    return {**_operation(model.name, summary, content, reply), "description": _description(model)}


def _description(model: ModelSpec) -> str:
    """As HTML, in which the names of a signature stay text. Markdown would make links and images of them."""
    rows = [
        f"<tr><td>{side[:-1]}</td><td>{_cell(each.get('name', ''))}</td><td>{_cell(_type_name(each))}</td></tr>"
        for side in ("inputs", "params", "outputs")
        for each in model.signature.get(side, ())
    ]
    return f"<table>{''.join(rows)}</table>" if rows else "The model has no signature."


def _cell(text: object) -> str:
    return html.escape(" ".join(str(text).split()))


def _type_name(entry: Json) -> str:
    if entry["type"] == "tensor":
        return f"{entry['tensor-spec']['dtype']} {entry['tensor-spec']['shape']}"
    default = f", default {json.dumps(entry['default'])}" if "default" in entry else ""
    fields = f" of {', '.join(entry['properties'])}" if entry["type"] == "object" else ""
    return f"{entry['type']}{fields}{'' if entry.get('required', True) else ', optional'}{default}"


def _request(model: ModelSpec) -> Json:
    inputs = model.signature.get("inputs") or ([] if model.model_kind.is_pyfunc else _as_signature(model))
    is_table = _is_table(inputs) and not model.traits.get("takes_list")
    key = "dataframe_records" if is_table else "inputs"
    fields = {key: _values(inputs)}
    if params := model.signature.get("params"):
        fields["params"] = _object({each["name"]: _param(each) for each in params}, [])
    return _object(fields, [key])


def _as_signature(model: ModelSpec) -> list[Json]:
    return [
        {"name": each.name, "type": "tensor", "tensor-spec": {"dtype": DTYPES[each.datatype].name, "shape": each.shape}}
        for each in model.inputs.values()
    ]


def _is_table(entries: list[Json]) -> bool:
    return bool(entries) and "name" in entries[0] and entries[0]["type"] != "tensor"


def _values(entries: list[Json]) -> Json:
    if not entries:
        return {}
    if entries[0]["type"] == "tensor":
        return _row(entries)
    is_bare_rows = len(entries) > 1 and "name" not in entries[0]
    row = {"type": "array", "prefixItems": list(map(_value, entries))} if is_bare_rows else _row(entries)
    return {"type": "array", "items": row}


def _row(entries: list[Json]) -> Json:
    if entries and "name" not in entries[0]:
        return _value(entries[0])
    return _fields({str(each["name"]): each for each in entries})


def _fields(entries: dict[str, Json]) -> Json:
    required = [name for name, each in entries.items() if each.get("required", True)]
    return _object({name: _value(each) for name, each in entries.items()}, required)


def _object(properties: Json, required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _param(entry: Json) -> Json:
    value = _value(entry)
    return {**({"type": "array", "items": value} if entry.get("shape") else value), "default": entry.get("default")}


def _value(entry: Json) -> Json:
    kind = entry["type"]
    if kind == "tensor":
        return _tensor(entry["tensor-spec"]["dtype"], entry["tensor-spec"]["shape"])
    if kind == "array":
        return {"type": "array", "items": _value(entry["items"])}
    if kind == "map":
        return {"type": "object", "additionalProperties": _value(entry["values"])}
    return _fields(entry["properties"]) if kind == "object" else _SCALARS.get(kind, {})


def _tensor(dtype: str, shape: list[int]) -> Json:
    is_text = dtype.startswith(("str", "bytes", "object"))
    schema: Json = {"type": "string" if is_text else _TENSOR_CELLS.get(dtype.removeprefix("bf")[0], "number")}
    for size in reversed(shape):
        schema = {"type": "array", "items": schema, **({"minItems": size, "maxItems": size} if size > 0 else {})}
    return schema
