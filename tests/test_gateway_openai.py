"""OpenAI's own client against the gateway, and MLflow's evaluation against a deployment as an endpoint."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import mlflow
import numpy as np
import openai
import pandas as pd
import pydantic
import pytest
from mlflow.deployments import set_deployments_target
from mlflow.metrics.genai import make_genai_metric_from_prompt
from support.agents import save_agent, save_completer, save_embedder, save_transformer
from support.gateways import Gateway
from support.models import THIS_PYTHON, X, save_onnx, scale_graph
from support.servers import eventually

from mlflow_triton.errors import CannotStream, NotFound

CHATTING = [pytest.param("chat_model", marks=pytest.mark.slow), pytest.param("chat_agent", marks=pytest.mark.slow)]
CHATTING.append("responses_agent")
FUNCTION = {
    "name": "weather",
    "parameters": pydantic.create_model("Weather", city=(str, ...), title=(str, "")).model_json_schema(),
}
SAVERS = {
    "completer": save_completer,
    "embedder": save_embedder,
    "onnx": lambda folder: save_onnx(folder, scale_graph(2)),
}


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def deploy(client, tmp_path_factory):
    """Gives the name of a kind of model, which it deploys when it is first asked for."""
    names = {}

    def deploy(kind):
        if kind not in names:
            folder = tmp_path_factory.mktemp(kind)
            path = SAVERS[kind](folder) if kind in SAVERS else save_agent(folder, kind)
            names[kind] = client.create_deployment(f"llm-{kind}", path, config=THIS_PYTHON)["name"]
        return names[kind]

    return deploy


@pytest.fixture(scope="module")
def api(triton):
    with Gateway(triton.address, env={"MLFLOW_TRITON_GATEWAY_TOKEN": "a token"}) as gateway:
        yield openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="a token", max_retries=0, timeout=60)


@pytest.fixture(params=CHATTING)
def model(request, deploy):
    return deploy(request.param)


@pytest.fixture(params=[CHATTING[0], CHATTING[2]])
def tool_user(request, deploy):
    return deploy(request.param)


def test_a_chat_completion(api, model, client):
    raw = api.chat.completions.with_raw_response.create(model=model, messages=said("hi there"), temperature=0)
    reply = openai.types.chat.ChatCompletion.model_validate_json(raw.text)
    assert reply.model == model
    assert reply.choices[0].message.content == "HI THERE"
    assert reply.choices[0].finish_reason == "stop"
    assert reply.choices[0].message.tool_calls is None
    assert raw.headers["X-MLflow-Release"] == client.get_deployment(model)["release"]


def test_a_streamed_chat_completion(api, model, client):
    stream = api.chat.completions.create(model=model, messages=said("hi there"), stream=True)
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate(each.to_dict()) for each in stream]
    assert [each.choices[0].delta.content for each in chunks] == ["HI", " THERE", None]
    assert [each.choices[0].finish_reason for each in chunks] == [None, None, "stop"]
    assert [each.choices[0].delta.role for each in chunks] == ["assistant", None, None]
    assert len({each.id for each in chunks}) == 1
    assert stream.response.headers["X-MLflow-Release"] == client.get_deployment(model)["release"]


def test_a_response(api, model):
    raw = api.responses.with_raw_response.create(model=model, input="hi there", instructions="Shout.")
    reply = openai.types.responses.Response.model_validate(
        {**json.loads(raw.text), "usage": None, "output": json.loads(raw.text)["output"][-1:]}
    )
    assert reply.output_text == "HI THERE"
    assert reply.status == "completed"


def test_a_streamed_response(api, model):
    with api.responses.stream(model=model, input=said([{"type": "input_text", "text": "hi there"}])) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "HI THERE"
    assert [each.snapshot for each in events if each.type == "response.output_text.delta"] == ["HI", "HI THERE"]
    assert [each.sequence_number for each in events] == list(range(len(events)))


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_call_and_its_result_in_a_chat(api, tool_user, streams):
    request = {"model": tool_user, "tools": [{"type": "function", "function": FUNCTION}]}
    if streams:
        with api.chat.completions.stream(messages=said("weather?"), **request) as stream:
            message = stream.get_final_completion().choices[0].message
    else:
        message = api.chat.completions.create(messages=said("weather?"), **request).choices[0].message
    assert message.role == "assistant"
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    history = [*said("weather?"), message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert api.chat.completions.create(messages=history, **request).choices[0].message.content == "RAIN"


def test_a_tool_call_and_its_result_in_a_response(api, tool_user):
    request = {"model": tool_user, "tools": [{"type": "function", **FUNCTION}]}
    with api.responses.stream(input="weather?", **request) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    history = [*said("weather?"), call, {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}]
    assert api.responses.create(input=history, **request).output_text == "RAIN"


@pytest.mark.slow
def test_openais_spellings_reach_a_chat_model_as_its_params(api, deploy):
    messages = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *said("params")]
    reply = api.chat.completions.create(
        model=deploy("chat_model"), messages=messages, temperature=0, max_completion_tokens=5, stop="x", seed=1
    )
    assert json.loads(reply.choices[0].message.content) == [0.0, 5, ["x"], ["system", "user"]]
    assert reply.usage.total_tokens == 3


def test_an_error_before_the_first_chunk_has_its_status_and_no_path(api, model):
    with pytest.raises(openai.InternalServerError) as caught:
        api.chat.completions.create(model=model, messages=said("fail"))
    assert caught.value.body["message"] == "The model raised RuntimeError: no luck in <path>"
    with pytest.raises(openai.BadRequestError):
        api.chat.completions.create(model=model, messages=[{"content": "no role"}, "text"], stream=True)


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_an_error_in_the_middle_is_raised(api, deploy, route):
    request = {"model": deploy("responses_agent"), "stream": True}
    if route == "chat":
        stream = api.chat.completions.create(messages=said("hi fail"), **request)
    else:
        stream = api.responses.create(input="hi fail", **request)
    next(stream)
    with pytest.raises(openai.APIError, match="RuntimeError: no luck"):
        list(stream)


def test_a_caller_that_leaves_stops_the_model(api, model, tmp_path):
    with api.chat.completions.create(model=model, messages=said(f"wait {tmp_path}/gate"), stream=True) as stream:
        next(stream)
    eventually((tmp_path / "gate.closed").exists)


@pytest.mark.slow
def test_a_deleted_deployment_ends_its_stream_and_is_not_found(api, client, name, tmp_path):
    client.create_deployment(name, save_agent(tmp_path, "responses_agent"), config=THIS_PYTHON)
    stream = api.responses.create(model=name, input=f"wait {tmp_path}/gate", stream=True)
    client.delete_deployment(name)
    with pytest.raises(openai.APIError, match="has been deleted"):
        list(stream)
    with pytest.raises(openai.NotFoundError):
        api.responses.create(model=name, input="hi", stream=True)


@pytest.mark.slow
def test_chats_go_on_while_the_kind_of_model_changes(api, client, name, tmp_path):
    def chat():
        chunks = api.chat.completions.create(model=name, messages=said("hi there"), stream=True)
        return "".join(each.choices[0].delta.content or "" for each in chunks)

    client.create_deployment(name, save_agent(tmp_path, "chat_model"), config=THIS_PYTHON)
    for kind in ("chat_agent", "responses_agent"):  # the first takes the same request, and the second refuses it
        with ThreadPoolExecutor() as pool:
            update = pool.submit(client.update_deployment, name, save_agent(tmp_path, kind))
            while not update.done():
                assert chat() == "HI THERE"
                time.sleep(0.1)
        update.result()
        assert chat() == "HI THERE"


@pytest.mark.slow
def test_an_agent_that_cannot_stream_gives_one_chunk(api, client, deploy):
    model = deploy("agent_without_stream")
    (chunk,) = api.chat.completions.create(model=model, messages=said("hi there"), stream=True)
    assert chunk.choices[0].delta.content == "HI THERE"
    assert chunk.choices[0].finish_reason == "stop"
    events = api.responses.create(model=model, input="hi there", stream=True)
    assert [each.delta for each in events if each.type == "response.output_text.delta"] == ["HI THERE"]
    with pytest.raises(CannotStream, match="does not implement predict_stream"):
        next(client.predict_stream(model, {"messages": said("hi")}))


@pytest.mark.slow
def test_a_completion(api, client, deploy):
    model = deploy("completer")
    assert api.completions.create(model=model, prompt="once", temperature=1).choices[0].text == "ONCE"
    assert [each.choices[0].text for each in api.completions.create(model=model, prompt="once", stream=True)] == [
        "ONCE"
    ]
    assert client.get_endpoint(model).endpoint_type == "llm/v1/completions"
    assert client.predict(endpoint=model, inputs={"prompt": "once"})["choices"][0]["text"] == "ONCE"


@pytest.mark.slow
def test_embeddings(api, client, deploy):
    model = deploy("embedder")
    assert [each.embedding for each in api.embeddings.create(model=model, input=["a", "abc"]).data] == [
        [1, 0.5],
        [3, 0.5],
    ]
    (packed,) = api.embeddings.create(model=model, input="ab", encoding_format="base64").data
    assert np.frombuffer(base64.b64decode(packed.embedding), "<f4").tolist() == [2, 0.5]
    assert client.predict(endpoint=model, inputs={"input": "ab"})["data"][0]["embedding"] == [2, 0.5]


def test_the_list_has_the_language_models(api, deploy):
    agent, other = deploy("responses_agent"), deploy("onnx")
    listed = [each.id for each in api.models.list()]
    assert agent in listed
    assert other not in listed
    assert api.models.retrieve(agent).id == agent


def test_refusals_are_openais_errors(api, deploy):
    agent = deploy("responses_agent")
    for unknown in ("no-such-model", "openai/gpt-4", "x" * 100_000):
        with pytest.raises(openai.NotFoundError) as caught:
            api.responses.create(model=unknown, input="hi")
        assert caught.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="wrong").responses.create(model=agent, input="hi")
    with pytest.raises(openai.BadRequestError, match="Call /v1/chat/completions or /v1/responses"):
        api.embeddings.create(model=agent, input="hi")
    with pytest.raises(openai.BadRequestError, match="is no language model"):
        api.responses.create(model=deploy("onnx"), input="hi")
    with pytest.raises(openai.BadRequestError, match="Send the whole conversation"):
        api.responses.create(model=agent, input="hi", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="Invalid role"):
        api.responses.create(model=agent, input=[{"role": "narrator", "content": "hi"}])


@pytest.fixture
def as_target(triton):
    set_deployments_target(f"triton://{triton.address}")
    yield
    mlflow.deployments.utils._deployments_target = None


def test_mlflow_evaluates_an_endpoint_and_judges_with_it(model, as_target):
    judge = make_genai_metric_from_prompt(
        "shouted", judge_prompt="score: 4, justification: {question}", model=f"endpoints:/{model}"
    )
    questions = pd.DataFrame({"inputs": ["hi there", "bye"]})
    with mlflow.start_run():
        result = mlflow.models.evaluate(f"endpoints:/{model}", questions, extra_metrics=[mlflow.metrics.latency()])
    assert list(result.tables["eval_results_table"]["outputs"]) == ["HI THERE", "BYE"]
    assert judge(question=["why"]).scores == [4]


def test_an_endpoint_gives_a_models_own_form_bare(client, deploy):
    agent = deploy("responses_agent")
    by_endpoint = client.predict(endpoint=agent, inputs={"input": said("hi")})
    assert by_endpoint == client.predict(agent, {"input": said("hi")})["predictions"]
    assert by_endpoint.release == client.get_endpoint(agent).release


def test_an_endpoint_streams_a_chat_or_its_own_form(client, deploy):
    agent = deploy("responses_agent")
    chunks = client.predict_stream(endpoint=agent, inputs={"messages": said("hi there")})
    assert [each["choices"][0]["delta"].get("content") for each in chunks] == ["HI", " THERE", None]
    assert chunks.release == client.get_endpoint(agent).release
    own = {"input": said("hi")}
    assert list(client.predict_stream(endpoint=agent, inputs=own)) == list(client.predict_stream(agent, own))


def test_any_other_model_is_an_endpoint_too(client, deploy):
    model = deploy("onnx")
    assert client.get_endpoint(model)["task"] is None
    assert client.get_endpoint(model) in client.list_endpoints()
    for inputs in ({"INPUT0": X}, {"inputs": {"INPUT0": X.tolist()}}):
        assert client.predict(endpoint=model, inputs=inputs)["outputs"]["OUTPUT0"].tolist() == (2 * X).tolist()
    with pytest.raises(NotFound):
        client.get_endpoint("no-such-model")


@pytest.mark.extended
@pytest.mark.parametrize("task", ["chat", "embeddings"])
def test_the_transformers_flavors_own_tasks(api, client, name, tmp_path, task):
    path = save_transformer(tmp_path, task)
    client.create_deployment(name, path, config=THIS_PYTHON)
    local = mlflow.pyfunc.load_model(path)
    if task == "chat":
        (answer,) = local.predict({"messages": said("a b"), "max_tokens": 3})
        (chunk,) = api.chat.completions.create(model=name, messages=said("a b"), max_tokens=3, stream=True)
        assert chunk.choices[0].delta.content == answer["choices"][0]["message"]["content"]
    else:
        expected = [each["embedding"] for each in local.predict({"input": ["a", "b a"]})["data"]]
        served = [each.embedding for each in api.embeddings.create(model=name, input=["a", "b a"]).data]
        np.testing.assert_allclose(served, expected, rtol=1e-5)
