"""A lock on S3: an object that is created only if absent, and rewritten while its holder lives."""

from __future__ import annotations

import contextlib
import email.utils
import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from botocore.exceptions import BotoCoreError, ClientError

from .protocol import Busy

log = logging.getLogger(__name__)

LEASE_S = 12.0
RENEW_S = 1.5
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class _Holder(NamedTuple):
    """The defaults stand for a lock that nobody holds."""

    owner: str = ""
    etag: str = ""
    age_s: float = 0
    """By the bucket's own clock."""


class Lease:
    def __init__(self, s3: Any, bucket: str, key: str) -> None:
        self._s3 = s3
        self._where = {"Bucket": bucket, "Key": key}
        self._owner = uuid.uuid4().hex
        self._etag = ""
        self._renewed = float("-inf")
        self._lost = False

    def held(self) -> bool:
        return not self._lost and time.monotonic() - self._renewed < LEASE_S - RENEW_S

    def confirm(self) -> None:
        """Ask the bucket whose the lock is, without waiting for the next renewal to find out."""
        if self._read().owner != self._owner:
            self._lost = True

    def _write(self, **condition: str) -> bool:
        started = time.monotonic()
        try:
            body = f"{self._owner} {uuid.uuid4().hex}".encode()
            self._etag = self._s3.put_object(**self._where, Body=body, **condition)["ETag"]
        except ClientError as error:
            if error.response["Error"].get("Code") not in _LOST_RACE:
                raise
            return False
        self._renewed = started
        return True

    def _read(self) -> _Holder:
        try:
            found = self._s3.get_object(**self._where)
        except self._s3.exceptions.NoSuchKey:
            return _Holder()
        date = found["ResponseMetadata"]["HTTPHeaders"].get("date", "").partition("GMT")[0]
        age = (email.utils.parsedate_to_datetime(f"{date}GMT") - found["LastModified"]).total_seconds() if date else 0
        return _Holder(found["Body"].read(32).decode(errors="replace"), found["ETag"], age)

    def acquire(self, wait_s: float) -> None:
        """Gives up only on a holder that was seen to be alive, so even `wait_s=0` outlasts a dead one."""
        deadline = time.monotonic() + wait_s
        seen_alive = False
        last_etag = ""
        changed_at = 0.0
        while not self._write(IfNoneMatch="*"):
            holder = self._read()
            if holder.etag != last_etag:
                seen_alive = seen_alive or bool(last_etag)
                last_etag = holder.etag
                changed_at = time.monotonic()
            silent_s = max(holder.age_s - 1, time.monotonic() - changed_at)  # the bucket counts in whole seconds
            # Our own lock is there if a retried write had in fact arrived.
            abandoned = holder.owner == self._owner or silent_s > LEASE_S
            if holder.etag and abandoned and self._write(IfMatch=holder.etag):
                break
            if seen_alive and time.monotonic() > deadline:
                raise Busy
            time.sleep(random.uniform(0.1, 0.4))
        if self._write(IfNoneMatch="*"):
            log.warning("This S3 server ignores conditional writes. Run only one change to a name at a time.")

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(RENEW_S):
            with contextlib.suppress(BotoCoreError, ClientError):  # `held` notices a long outage
                if not self._write(IfMatch=self._etag):
                    holder = self._read()
                    self._etag = holder.etag
                    if holder.owner != self._owner:
                        self._lost = True
                        return

    def release(self) -> None:
        with contextlib.suppress(BotoCoreError, ClientError):  # it runs out by itself
            self.confirm()
            if self.held():
                self._s3.delete_object(**self._where)


@contextlib.contextmanager
def hold(s3: Any, bucket: str, key: str, wait_s: float) -> Iterator[Lease]:
    lease = Lease(s3, bucket, key)
    done = threading.Event()
    lease.acquire(wait_s)
    renewer = threading.Thread(target=lease.renew_until, args=[done], daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        done.set()
        renewer.join()
        lease.release()
