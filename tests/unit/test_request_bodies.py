"""Our HTTP bodies are tritonclient's, byte for byte."""

import numpy as np
import pytest
import tritonclient.http
from hypothesis import given
from hypothesis import strategies as st

from mlflow_triton.transports import bodies, tensors
from mlflow_triton.transports.protocol import Request

pytestmark = pytest.mark.core
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
BLOBS = st.lists(st.binary(max_size=300) | st.text(max_size=5), min_size=1, max_size=40)
MANY_BLOBS = st.builds(lambda values, times: values * times, BLOBS, st.integers(1, 60))


def as_bytes(values):
    return np.array([each.encode() if isinstance(each, str) else each for each in values], object)


def their_input(name, datatype, array):
    return tritonclient.http.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)


@given(MANY_BLOBS, st.booleans())
def test_a_request_is_written_as_they_write_it(values, with_options):
    inputs = [("text é", "BYTES", as_bytes(values)), ("x", "FP32", ROWS.T)]
    request = Request("m", [tensors.from_array(*each) for each in inputs], 1)
    options = {}
    if with_options:
        request.id = "7"
        request.parameters = {"priority": 2}
        request.outputs = {"y": {"classification": 3}}
        output = tritonclient.http.InferRequestedOutput("y", class_count=3)
        options = {"request_id": "7", "priority": 2, "outputs": [output]}
    theirs = [their_input(*each) for each in inputs]
    expected, json_size = tritonclient.http.InferenceServerClient.generate_request_body(theirs, **options)
    header, *data = bodies.write(request)
    assert header == expected[:json_size].replace(b"\\u00E9", "é".encode())
    assert b"".join(data) == expected[json_size:]


@given(MANY_BLOBS)
def test_their_strings_are_read(values):
    packed = their_input("t", "BYTES", as_bytes(values))._get_binary_data()
    assert tensors.to_array("BYTES", [len(values)], packed).tolist() == as_bytes(values).tolist()


@given(MANY_BLOBS)
def test_text_and_bytes_together_are_packed_as_they_pack_them(values):
    ours = tensors.from_array("t", "BYTES", np.array(values, object))
    assert b"".join(ours.parts) == their_input("t", "BYTES", as_bytes(values))._get_binary_data()


def test_a_body_like_an_earlier_one_has_its_own_parameters_and_bytes():
    def body(flag, number):
        sent = tensors.from_array("x", "FP32", np.full(2, number, np.float32))
        return bodies.write(Request("m", [sent], 1, parameters={"flag": flag}))

    body(1, 1)
    body(True, 1)
    text, data = body(True, 2)
    assert b'"flag":true' in text
    assert np.frombuffer(data, np.float32).tolist() == [2, 2]
