"""A ResponsesAgent around a small instruction-tuned model. streaming_agent.py logs this file as the model."""

import threading
import uuid
from collections.abc import Iterator

import mlflow
import transformers
from mlflow.pyfunc import ResponsesAgent
from mlflow.types.responses import ResponsesAgentRequest, ResponsesAgentResponse, ResponsesAgentStreamEvent


class SmolAgent(ResponsesAgent):
    def load_context(self, context) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(context.artifacts["weights"])
        self.model = transformers.AutoModelForCausalLM.from_pretrained(context.artifacts["weights"], dtype="float32")
        self.max_new_tokens = context.model_config["max_new_tokens"]

    def predict(self, request: ResponsesAgentRequest) -> ResponsesAgentResponse:
        *_, done = self.predict_stream(request)
        return ResponsesAgentResponse(output=[done.item])

    def predict_stream(self, request: ResponsesAgentRequest) -> Iterator[ResponsesAgentStreamEvent]:
        item_id, text = f"msg_{uuid.uuid4().hex}", ""
        for piece in self._generate(request):
            text += piece
            yield ResponsesAgentStreamEvent(**self.create_text_delta(piece, item_id))
        item = self.create_text_output_item(text, item_id)
        yield ResponsesAgentStreamEvent(type="response.output_item.done", item=item)

    def _generate(self, request: ResponsesAgentRequest) -> Iterator[str]:
        messages = self.prep_msgs_for_cc_llm([each.model_dump(exclude_none=True) for each in request.input])
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        pieces = transformers.TextIteratorStreamer(
            self.tokenizer, skip_prompt=True, timeout=60, skip_special_tokens=True
        )
        is_closed = threading.Event()
        options = {
            "streamer": pieces,
            "do_sample": False,
            "max_new_tokens": request.max_output_tokens or self.max_new_tokens,
            "stopping_criteria": [lambda *_, **__: is_closed.is_set()],
        }
        threading.Thread(target=self.model.generate, kwargs={**prompt, **options}).start()
        try:
            yield from filter(None, pieces)
        finally:
            is_closed.set()  # a caller that leaves closes this generator, and the thread must stop too


mlflow.models.set_model(SmolAgent())
