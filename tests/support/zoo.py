"""Models that this plugin did not deploy, placed in a repository by hand."""

from mlflow_triton.schema import DTYPES

from .models import python_backend

ECHO = "outputs = {name.replace('in', 'out'): array for name, array in inputs.items()}"


def tensors(side, **ports):
    """Each port is a type and dims, and optionally more config text."""
    return "".join(
        f"{side} {{ name: '{name}' data_type: TYPE_{kind.replace('BYTES', 'STRING')} dims: {dims} {' '.join(more)} }}\n"
        for name, (kind, dims, *more) in ports.items()
    )


def model(name, body, inputs, outputs, extra=""):
    config = f"backend: 'python'\n{tensors('input', **inputs)}{tensors('output', **outputs)}{extra}"
    return {f"{name}/config.pbtxt": config, f"{name}/1/model.py": python_backend(body)}


def passthrough(name, inputs, outputs, extra=""):
    """It hands tensors on as they are, which NumPy could not do for BF16."""
    files = model(name, "outputs = {}", inputs, outputs, extra)
    files[f"{name}/1/model.py"] = (
        "import triton_python_backend_utils as pb\n"
        "def copy(tensor):\n"
        "    name = tensor.name().replace('in', 'out')\n"
        "    return pb.Tensor.from_dlpack(name, tensor.to_dlpack()) if 'BF16' in name "
        "else pb.Tensor(name, tensor.as_numpy())\n"
        "class TritonPythonModel:\n"
        "    def execute(self, requests):\n"
        "        return [pb.InferenceResponse([copy(each) for each in request.inputs()]) for request in requests]\n"
    )
    return files


ROWS = {"in": ("FP32", [3])}, {"out": ("FP32", [3])}
CONTROL = "{ name: '%s' control { kind: CONTROL_SEQUENCE_%s int32_false_true: [0, 1] } }"
STEP = (
    "{ model_name: 'rows' model_version: -1 input_map { key: 'in' value: '%s' } output_map { key: 'out' value: '%s' } }"
)
ZOO = {
    **passthrough(
        "types",
        {f"in_{kind}": (kind, [-1], "optional: true") for kind in DTYPES},
        {f"out_{kind}": (kind, [-1]) for kind in DTYPES},
    ),
    **model("rows", ECHO, ROWS[0], {"out": ("FP32", [3], "label_filename: 'labels.txt'")}, "max_batch_size: 8"),
    "rows/labels.txt": "cat\ndog: small\nowl\n",
    **model("matrix", ECHO, {"in": ("FP32", [-1, -1])}, {"out": ("FP32", [-1, -1])}),
    **model("wide", ECHO, {"in": ("FP32", [-1])}, {"out": ("FP32", [-1])}, "max_batch_size: 100000"),
    **model(
        "table",
        ECHO,
        {"in_n": ("INT64", [1]), "in_x": ("FP64", [1]), "in_s": ("BYTES", [1], "optional: true")},
        {"out_n": ("INT64", [1]), "out_x": ("FP64", [1]), "out_s": ("BYTES", [1])},
        "max_batch_size: 1000",
    ),
    **model(
        "about",
        "time.sleep(inputs['sleep'][0])\n"
        "outputs = {'said': np.array([json.dumps([request.request_id(), json.loads(request.parameters())])], object)}",
        {"sleep": ("FP64", [1])},
        {"said": ("BYTES", [1])},
    ),
    **model(
        "total",
        "key = request.correlation_id()\n"
        "self.state[key] = inputs['in'] + (0 if inputs['start'].item() else self.state[key])\n"
        "total = self.state.pop(key) if inputs['end'].item() else self.state[key]\n"
        "outputs = {'out': total, 'open': np.array([[len(self.state)]], np.int32)}",
        {"in": ("INT32", [1])},
        {"out": ("INT32", [1]), "open": ("INT32", [1])},
        "max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000 "
        f"oldest {{ max_candidate_sequences: 4 }} "
        f"control_input [{CONTROL % ('start', 'START')}, {CONTROL % ('end', 'END')}] }}",
    ),
    "chain/config.pbtxt": f"platform: 'ensemble' max_batch_size: 8 "
    f"{tensors('input', **ROWS[0])}{tensors('output', **ROWS[1])}"
    f"ensemble_scheduling {{ step [{STEP % ('in', 'mid')}, {STEP % ('mid', 'out')}] }}",
    "chain/1/.keep": "",
    **model(
        "nchw",
        ECHO,
        {"in": ("FP32", [3, 4, 6], "format: FORMAT_NCHW")},
        {"out": ("FP32", [3, 4, 6])},
        "max_batch_size: 2",
    ),
    **model("grey", ECHO, {"in": ("UINT8", [4, 6, 1])}, {"out": ("UINT8", [4, 6, 1])}),
}
