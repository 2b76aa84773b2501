# This is appended to the entry file of a Python model that a router calls, whichever version has written that file.
# A call between models loses the parameters that are floats, and the code of an error. See calls.py for the other end.


def _mlflow_triton_side(release: type, deployment: str) -> type:
    import json
    from typing import Any

    import triton_python_backend_utils as pb_utils

    def add_codes_to_errors() -> None:
        class CodedError(pb_utils.TritonError):
            def __init__(self, message: str, code: Any = pb_utils.TritonError.INTERNAL) -> None:
                super().__init__(f"{message} [code {code.name}]", code)

        pb_utils.TritonError = CodedError

    class Unpacked:
        def __init__(self, request: Any) -> None:
            self._request = request

        def parameters(self) -> str:
            return json.loads(self._request.parameters())["mlflow_packed_parameters"]

        def __getattr__(self, name: str) -> Any:
            return getattr(self._request, name)

    def unpacked(request: Any) -> Any:
        return Unpacked(request) if request.parameters().startswith('{"mlflow_packed_parameters"') else request

    class Side(release):
        def initialize(self, args: dict[str, str]) -> None:
            add_codes_to_errors()
            if hasattr(release, "initialize"):  # its metrics and its logs go under the deployment's name
                super().initialize({**args, "model_name": deployment})

        def execute(self, requests: list[Any]) -> Any:
            return super().execute([unpacked(request) for request in requests])

    return Side
