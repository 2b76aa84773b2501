"""A repository seen from outside, on a disk or on S3, and traffic against a deployment."""

import contextlib
import hashlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3

from .models import factor_of, write_files
from .servers import tree

LONGEST_WAIT_S = 5  # above what two busy cores cause, and below the load of a worker


def _belongs_to(name, path):
    """Whether a snapshot covers the path. It leaves out the list of failed attempts, which a failure extends."""
    return name in path and not path.endswith(".failures.json")


class Disk:
    def __init__(self, folder):
        self.folder, self.address = folder, str(folder)

    def write(self, files):
        write_files(self.folder, files)

    def snapshot(self, name):
        return {path: digest for path, digest in tree(self.folder).items() if _belongs_to(name, path)}


class Bucket:
    def __init__(self, endpoint):
        self.s3, self.bucket = boto3.client("s3", endpoint_url=endpoint), f"b{uuid.uuid4().hex[:8]}"
        self.address = f"s3://{endpoint}/{self.bucket}/models"
        self.s3.create_bucket(Bucket=self.bucket)

    def write(self, files):
        def put(key):
            self.s3.put_object(Bucket=self.bucket, Key=f"models/{key}", Body=files[key])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, files))

    def snapshot(self, name):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        found = {
            item["Key"].removeprefix("models/"): item["ETag"] for page in pages for item in page.get("Contents", ())
        }
        return {key: hashlib.sha256(tag.encode()).hexdigest() for key, tag in found.items() if _belongs_to(name, key)}


@contextlib.contextmanager
def traffic(client, name):
    """Call a scaling model without pause. Yields the set of factors seen; a failed or held request fails the test."""
    seen, done = set(), threading.Event()

    def call():
        while not done.wait(0.01):
            seen.add(factor_of(client, name, timeout=LONGEST_WAIT_S))

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            yield seen
        finally:
            done.set()
        for caller in callers:
            caller.result()
