"""MLflow's webhooks: subscribing to them, and checking their signatures."""

from __future__ import annotations

import base64
import hmac
import re
import time
from collections.abc import Mapping

import mlflow

from ..errors import InvalidInput, InvalidState, translated
from ..settings import Settings

SECRET_VARIABLE = Settings.variable("webhook_secret")
EVENTS = ["model_version.created", "model_version_alias.created", "model_version_alias.deleted"]
MAX_AGE_S = 300


@translated
def register_webhook(url: str, *, settings: Settings | None = None) -> str:
    """Have the MLflow server call a running sync. Registering the same URL again renews its secret.

    Args:
        url: Where that sync listens, as the MLflow server reaches it.
        settings: Its `webhook_secret` signs the calls. The default is read from the environment.

    Returns:
        The webhook's id.

    Raises:
        InvalidInput: No secret is set.
        InvalidState: This MLflow is older than 3.3, and has no webhooks.
        MlflowException: The MLflow server cannot be reached, or it refuses the webhook.
    """
    secret = (settings or Settings()).webhook_secret
    if not secret:
        raise InvalidInput(f"Set {SECRET_VARIABLE} to a long random text, here and for `mlflow-triton sync`.")
    client = mlflow.MlflowClient()
    if not hasattr(client, "create_webhook"):
        raise InvalidState("Webhooks need MLflow 3.3 or later. Without them, sync still polls.")
    known_id = _find(client, url)
    if known_id:
        return client.update_webhook(known_id, events=EVENTS, secret=secret).webhook_id
    return client.create_webhook("mlflow-triton-sync", url, EVENTS, secret=secret).webhook_id


def _find(client: mlflow.MlflowClient, url: str) -> str | None:
    page = client.list_webhooks()
    while True:
        for webhook in page:
            if webhook.url == url:
                return webhook.webhook_id
        if not page.token:
            return None
        page = client.list_webhooks(page_token=page.token)


def is_authentic(secret: str | None, headers: Mapping[str, str], body: bytes) -> bool:
    """Whether a call was signed with the secret, and lately."""
    sent_at = headers.get("x-mlflow-timestamp", "")
    if not secret or not re.fullmatch(r"[0-9]{1,12}", sent_at) or abs(time.time() - int(sent_at)) > MAX_AGE_S:
        return False
    signed = f"{headers.get('x-mlflow-delivery-id', '')}.{sent_at}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(secret.encode(), signed, "sha256"))
    return hmac.compare_digest(expected, headers.get("x-mlflow-signature", "").encode())
