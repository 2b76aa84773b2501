"""Triton behind a SageMaker endpoint, which has one route: inference on the endpoint's model."""

from __future__ import annotations

import os
from typing import Any

import boto3
from botocore import exceptions as aws
from botocore.config import Config

from ..errors import ConnectionLost, Denied, InvalidInput, NoMetadata, TimedOut, TritonError
from ..settings import Settings
from . import bodies, rest
from .connections import JSON_LENGTH, Reply
from .protocol import NO_EXTRAS, Address, CallExtras, Json, Output, Request, refusal, timed_out, unreachable

_ARGUMENTS = {
    "content-type": "ContentType",
    "x-amzn-sagemaker-target-model": "TargetModel",
    "x-amzn-sagemaker-target-variant": "TargetVariant",
    "x-amzn-sagemaker-custom-attributes": "CustomAttributes",
    "x-amzn-sagemaker-inference-component": "InferenceComponentName",
}


class SageMakerTransport:
    max_body_bytes = 6_000_000

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self._settings = settings
        self._clients: dict[tuple[int, int], Any] = {}  # by process and timeout, which boto3 fixes for each client

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()  # it connects again when it is next used

    def infer(self, request: Request) -> dict[str, Output]:
        headers = {name.lower(): value for name, value in (request.headers or {}).items()}
        if request.version or request.query or request.compression or headers.keys() - _ARGUMENTS.keys():
            raise InvalidInput(
                "SageMaker passes on no model_version, query_params or compression, "
                f"and only the headers {list(_ARGUMENTS)[1:]}."
            )
        body = bodies.write(request)
        headers.setdefault("content-type", bodies.cloud_content_type("sagemaker", body))
        arguments = {_ARGUMENTS[name]: value for name, value in headers.items()}
        return rest.read_outputs(self._invoke(b"".join(body), arguments, request.timeout_s), self.address)

    def config(self, model: str, version: str = "", extras: CallExtras = NO_EXTRAS) -> Json:
        raise NoMetadata(f"{self.address} can only predict, and does not describe its model.")

    metadata = config

    def ready(self, timeout_s: float = 0) -> bool:
        """There is no route to ask, so only a request can tell."""
        return True

    def _client(self, timeout_s: float) -> Any:
        seconds = min(max(round(timeout_s), 1), 75)  # SageMaker itself stops at 70
        key = os.getpid(), seconds
        if key not in self._clients:
            # Retries are ours, since only we know which requests may be repeated.
            config = Config(read_timeout=seconds, connect_timeout=5, retries={"total_max_attempts": 1})
            session = boto3.session.Session(**self._settings.aws_session())
            self._clients.setdefault(key, session.client("sagemaker-runtime", config=config))
        return self._clients[key]

    def _invoke(self, body: bytes, arguments: Json, timeout_s: float) -> Reply:
        try:
            reply = self._client(timeout_s).invoke_endpoint(EndpointName=self.address.host, Body=body, **arguments)
            content = reply["Body"].read()
        except aws.ClientError as error:
            if int(error.response.get("OriginalStatusCode") or 0):  # Triton's own refusal, wrapped
                said = error.response.get("OriginalMessage", "").encode()
                return Reply(int(error.response["OriginalStatusCode"]), {}, memoryview(said))
            raise self._refusal(error) from error
        except aws.ReadTimeoutError as error:
            raise timed_out(self.address, timeout_s) from error
        except aws.NoCredentialsError as error:
            raise Denied(f"There are no AWS credentials for {self.address}.") from error
        except (aws.HTTPClientError, aws.IncompleteReadError) as error:
            raise ConnectionLost(f"{self.address} closed the connection: {error}") from error
        except aws.BotoCoreError as error:
            raise unreachable(self.address, error) from error
        json_size = reply.get("ContentType", "").partition("json-header-size=")[2]
        return Reply(200, {JSON_LENGTH: json_size}, memoryview(content))

    def _refusal(self, error: aws.ClientError) -> TritonError:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status in (401, 403):
            return Denied(f"{error}. Check the AWS credentials.")
        code = error.response["Error"].get("Code", "")
        if code == "ModelError":  # with the status 0: the container gave no reply, so the words are SageMaker's
            if "could not get a response" in str(error):
                return ConnectionLost(f"The container behind {self.address} gave no reply: {error}")
            return TimedOut(f"SageMaker stopped waiting for {self.address}: {error}")
        return refusal(429 if code.startswith("Throttl") else status, str(error), self.address)
