"""Results that hold torch's tensors. They stand apart because the MLflow 2 environment has no torch."""

import pytest

from mlflow_triton.runtime import DataError, codec


def test_a_transformers_output_arrives_as_itself_with_each_tensor_sent_once():
    import torch
    from transformers.modeling_outputs import SequenceClassifierOutput

    message = codec.dumps(SequenceClassifierOutput(logits=torch.ones(100, 100)), result=True)
    output = codec.loads(message)
    assert type(output) is SequenceClassifierOutput
    assert output.logits is output[0]
    assert output.loss is None
    assert len(message) < 41_000


def test_torchs_own_tuples_keep_their_fields():
    import torch

    top, size = codec.loads(codec.dumps([torch.topk(torch.tensor([1, 5, 2]), 1), torch.Size([2, 3])]))
    assert top.indices.tolist() == [1]
    assert size == (2, 3)


def test_a_torch_tensor_that_numpy_cannot_hold_is_refused():
    import torch

    with pytest.raises(DataError, match="unless NumPy can hold it"):
        codec.dumps(torch.eye(2).to_sparse())
