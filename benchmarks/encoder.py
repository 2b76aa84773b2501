"""A sentence embedder that needs no PyTorch. Each contender gets a copy of this code."""

import numpy as np
import onnxruntime
import tokenizers


class Encoder:
    def __init__(self, graph: str, vocabulary: str) -> None:
        self.files = (graph, vocabulary)
        self.session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        tokenizer = tokenizers.Tokenizer.from_file(vocabulary)
        tokenizer.padding = tokenizers.Padding()  # to the longest sentence, where the file asks for 128 tokens
        self.tokenizer = tokenizer.compile()

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), self.files  # a session cannot be pickled

    def predict(self, sentences: list[str]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch(sentences)
        ids = np.array([each.ids for each in encodings])
        mask = np.array([each.attention_mask for each in encodings])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self.session.run(None, inputs)[0]
        sums = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
