"""Results that hold torch's tensors."""

import pytest

from mlflow_triton.runtime import DataError, codec

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def classifier_output():
    import torch
    from transformers.modeling_outputs import SequenceClassifierOutput

    return SequenceClassifierOutput(logits=torch.ones(100, 100))


def test_a_transformers_output_arrives_as_itself(classifier_output):
    output = codec.loads(codec.dumps(classifier_output, result=True))
    assert type(output) is type(classifier_output)
    assert output.logits is output[0]
    assert output.loss is None


def test_a_tensor_that_is_both_an_item_and_an_attribute_is_sent_once(classifier_output):
    assert len(codec.dumps(classifier_output, result=True)) < classifier_output.logits.nbytes + 1000


def test_torchs_own_tuples_keep_their_fields():
    import torch

    top, size = codec.loads(codec.dumps([torch.topk(torch.tensor([1, 5, 2]), 1), torch.Size([2, 3])]))
    assert top.indices.tolist() == [1]
    assert size == (2, 3)


def test_a_torch_tensor_that_numpy_cannot_hold_is_refused():
    import torch

    with pytest.raises(DataError, match="unless NumPy can hold it"):
        codec.dumps(torch.eye(2).to_sparse())
