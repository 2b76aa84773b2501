"""Triton behind a SageMaker endpoint, which has one route: inference on the endpoint's model."""

from __future__ import annotations

import os
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    HTTPClientError,
    IncompleteReadError,
    NoCredentialsError,
    ReadTimeoutError,
)

from ..errors import ConnectionLost, Denied, InvalidInput, NoMetadata, TimedOut, TritonError
from ..settings import Settings
from .addresses import Address
from .connections import JSON_LENGTH, Reply
from .http import HttpTransport
from .protocol import Json, refusal, timed_out, unreachable

_BINARY = "application/vnd.sagemaker-triton.binary+json;json-header-size="
_ARGUMENTS = {
    "content-type": "ContentType",
    "x-amzn-sagemaker-target-model": "TargetModel",
    "x-amzn-sagemaker-target-variant": "TargetVariant",
    "x-amzn-sagemaker-custom-attributes": "CustomAttributes",
    "x-amzn-sagemaker-inference-component": "InferenceComponentName",
}


class SageMakerTransport(HttpTransport):
    max_body_bytes = 6_000_000

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address, self._settings = address, settings
        self._clients: dict[tuple[int, int], Any] = {}

    def _client(self, timeout_s: float) -> Any:
        key = os.getpid(), min(max(round(timeout_s), 1), 75)  # boto3 fixes it per client; SageMaker stops at 70
        if key not in self._clients:
            # Retries are ours, since only we know which requests may be repeated.
            config = Config(read_timeout=key[1], connect_timeout=5, retries={"total_max_attempts": 1})
            self._clients[key] = boto3.session.Session(**self._settings.aws_session()).client(
                "sagemaker-runtime", config=config
            )
        return self._clients[key]

    def _content_headers(self, json_size: int | None) -> Json:
        return {"Content-Type": "application/json" if json_size is None else f"{_BINARY}{json_size}"}

    def _send(self, method: str, path: str, headers: Json, body: list[Any], timeout_s: float) -> Reply:
        if method != "POST" or not path.partition("?")[0].endswith("/infer"):
            raise NoMetadata(f"{self.address} can only predict. Deploy to it with SageMaker's own tools.")
        if "?" in path or "/versions/" in path or not {name.lower() for name in headers} <= set(_ARGUMENTS):
            raise InvalidInput(
                "SageMaker passes on no model_version, query_params or compression, "
                f"and only the headers {list(_ARGUMENTS)[1:]}."
            )
        arguments = {_ARGUMENTS[name.lower()]: value for name, value in headers.items()}
        try:
            reply = self._client(timeout_s).invoke_endpoint(
                EndpointName=self.address.host, Body=b"".join(body), **arguments
            )
            content = reply["Body"].read()
        except ClientError as error:
            if int(error.response.get("OriginalStatusCode") or 0):  # Triton's own refusal, wrapped
                said = error.response.get("OriginalMessage", "").encode()
                return Reply(int(error.response["OriginalStatusCode"]), {}, memoryview(said))
            raise self._refusal(error) from error
        except ReadTimeoutError as error:
            raise timed_out(self.address, timeout_s) from error
        except NoCredentialsError as error:
            raise Denied(f"There are no AWS credentials for {self.address}.") from error
        except (HTTPClientError, IncompleteReadError) as error:
            raise ConnectionLost(f"{self.address} closed the connection: {error}") from error
        except BotoCoreError as error:
            raise unreachable(self.address, error) from error
        json_size = reply.get("ContentType", "").partition("json-header-size=")[2]
        return Reply(200, {JSON_LENGTH: json_size} if json_size else {}, memoryview(content))

    def _refusal(self, error: ClientError) -> TritonError:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status in (401, 403):
            return Denied(f"{error}. Check the AWS credentials.")
        code = error.response["Error"].get("Code", "")
        if code == "ModelError":  # with the status 0: the container gave no reply, so the words are SageMaker's
            if "could not get a response" in str(error):
                return ConnectionLost(f"The container behind {self.address} gave no reply: {error}")
            return TimedOut(f"SageMaker stopped waiting for {self.address}: {error}")
        return refusal(429 if code.startswith("Throttl") else status, str(error), self.address)
