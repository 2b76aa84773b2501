"""Language models that answer from their input, so that a test knows every word."""

import mlflow
from mlflow.models import ModelSignature
from mlflow.types import llm

from .models import new_path, save_pyfunc

# The last message is a command: "fail", "tool", "wait PATH", or else words to repeat.
_WORDS = """
import json, os, time
import mlflow

def words(text):
    if text.startswith("wait "):
        try:
            while not os.path.exists(text[5:]):
                yield "."
                time.sleep(0.02)
        finally:
            open(text[5:] + ".closed", "w").close()
        return
    for number, word in enumerate(text.split()):
        if word == "fail":
            raise RuntimeError(f"no luck in {os.getcwd()}/weights.bin")
        yield word.upper() if number == 0 else f" {word.upper()}"
"""

CHAT_MODEL = """
from mlflow.types.llm import *

CALL = ToolCall(id="call_1", function=FunctionToolCallArguments(name="weather", arguments='{"city": "Oslo"}'))

class Model(mlflow.pyfunc.ChatModel):
    def predict(self, context, messages, params):
        if messages[-1].content == "params":
            seen = [params.temperature, params.max_tokens, params.stop, [each.role for each in messages]]
            message = ChatMessage(role="assistant", content=json.dumps(seen))
        elif params.tools and messages[-1].role == "user":
            message = ChatMessage(role="assistant", tool_calls=[CALL])
        else:
            message = ChatMessage(role="assistant", content="".join(words(messages[-1].content)))
        usage = TokenUsageStats(prompt_tokens=1, completion_tokens=2, total_tokens=3)
        return ChatCompletionResponse(choices=[ChatChoice(message=message)], usage=usage, created=1)

    def predict_stream(self, context, messages, params):
        if params.tools and messages[-1].role == "user":
            deltas = [ChatChoiceDelta(tool_calls=[CALL])]
        else:
            deltas = (ChatChoiceDelta(content=word) for word in words(messages[-1].content))
        for delta in deltas:
            yield ChatCompletionChunk(choices=[ChatChunkChoice(delta=delta)], created=1)
        yield ChatCompletionChunk(choices=[ChatChunkChoice(delta=ChatChoiceDelta(), finish_reason="stop")], created=1)
"""

_AGENT_WITHOUT_STREAM = """
from mlflow.types.agent import *

CALL = {"id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
OWN_STEPS = [
    ChatAgentMessage(id="a", role="assistant", content="", tool_calls=[CALL]),
    ChatAgentMessage(id="b", role="tool", name="look_up", tool_call_id="call_1", content="found"),
]

class Model(mlflow.pyfunc.ChatAgent):
    def predict(self, messages, context=None, custom_inputs=None):
        answer = ChatAgentMessage(id="c", role="assistant", content="".join(words(messages[-1].content)))
        return ChatAgentResponse(messages=[*OWN_STEPS, answer], custom_outputs=custom_inputs)
"""

CHAT_AGENT = f"""{_AGENT_WITHOUT_STREAM}
    def predict_stream(self, messages, context=None, custom_inputs=None):
        yield from (ChatAgentChunk(delta=step) for step in OWN_STEPS)
        for word in words(messages[-1].content):
            yield ChatAgentChunk(delta=ChatAgentMessage(id="c", role="assistant", content=word))
"""

RESPONSES_AGENT = """
from mlflow.types.responses import *

CALL = {"type": "function_call", "id": "f", "call_id": "call_1", "name": "weather", "arguments": '{"city": "Oslo"}'}

def last_text(request):
    last = request.input[-1].model_dump()
    content = last.get("content") or last["output"]
    return content if isinstance(content, str) else content[0]["text"]

def message(text):
    return {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": text}]}

def wants_tool(request):
    return request.tools and request.input[-1].model_dump().get("role") == "user"

class Model(mlflow.pyfunc.ResponsesAgent):
    def predict(self, request):
        item = CALL if wants_tool(request) else message("".join(words(last_text(request))))
        return ResponsesAgentResponse(output=[item])

    def predict_stream(self, request):
        said = []
        for word in () if wants_tool(request) else words(last_text(request)):
            said.append(word)
            yield ResponsesAgentStreamEvent(type="response.output_text.delta", item_id="m", delta=word)
        yield ResponsesAgentStreamEvent(type="response.output_item.done", item=message("".join(said)) if said else CALL)
"""

CLASSES = {
    "chat_model": CHAT_MODEL,
    "chat_agent": CHAT_AGENT,
    "responses_agent": RESPONSES_AGENT,
    "agent_without_stream": _AGENT_WITHOUT_STREAM,
}


def save_agent(parent, kind):
    path = new_path(parent)
    code = path.with_name("agent.py")
    code.write_text(f"{_WORDS}{CLASSES[kind]}\nmlflow.models.set_model(Model())\n")
    mlflow.pyfunc.save_model(str(path), python_model=str(code), pip_requirements=[])
    return str(path)


def save_completer(parent):
    choice = "{'index': 0, 'text': each.upper(), 'finish_reason': 'stop'}"
    body = f"return [{{'choices': [{choice}]}} for each in model_input['prompt']]"
    signature = ModelSignature(llm.COMPLETIONS_MODEL_INPUT_SCHEMA, llm.COMPLETIONS_MODEL_OUTPUT_SCHEMA)
    return save_pyfunc(parent, body, signature=signature, metadata={"task": "llm/v1/completions"})


def save_embedder(parent):
    body = "return {'data': [{'embedding': np.array([len(each), 0.5])} for each in np.ravel(model_input['input'][0])]}"
    signature = ModelSignature(llm.EMBEDDING_MODEL_INPUT_SCHEMA, llm.EMBEDDING_MODEL_OUTPUT_SCHEMA)
    return save_pyfunc(parent, body, signature=signature)


_STREAM = '''
def chunks(self, context, model_input, params=None):
    """Each item is a step: a path to wait for, "fail", "crash", "forever PATH", or a value to yield."""
    for step in model_input["steps"]:
        if not isinstance(step, str):
            yield step
        elif step == "fail":
            raise ValueError("no luck")
        elif step == "crash":
            os._exit(1)
        elif step == "label":
            yield LABEL, params
        elif step.startswith("forever "):
            try:
                while True:
                    yield time.sleep(0.01)
            finally:
                open(step[8:], "w").close()
        else:
            while not os.path.exists(step):
                time.sleep(0.01)
'''


def save_streaming(parent, label="one", **options):
    head = "predict_stream = chunks\n    def predict(self, context, model_input, params=None):"
    return save_pyfunc(parent, "return LABEL", head=head, preamble=f"LABEL = {label!r}\n{_STREAM}", **options)


def save_transformer(parent, task):
    """A tiny GPT-2 with random weights, for the task llm/v1/`task`."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", chat_template=template)
    config = transformers.GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config) if task == "chat" else transformers.GPT2Model(config)
    pipeline = transformers.pipeline(
        "text-generation" if task == "chat" else "feature-extraction", model.eval(), tokenizer=tokenizer
    )
    path = str(new_path(parent))
    greedy = {"do_sample": False} if task == "chat" else None
    mlflow.transformers.save_model(pipeline, path, task=f"llm/v1/{task}", pip_requirements=[], model_config=greedy)
    return path
