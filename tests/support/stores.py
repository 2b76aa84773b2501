"""A repository seen from outside, on a disk or on S3, and traffic against a deployment."""

import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

import boto3
import pytest

from .models import factor_of, write_files
from .servers import Triton, tree

# The parameters of a fixture that runs on both. What has passed on a disk is repeated on S3 by `make test-all`.
DISK_AND_S3 = ["disk", pytest.param("s3", marks=[pytest.mark.extended, pytest.mark.xdist_group("s3")])]
# For a test of the fixture `site` that would use nothing of S3 that its neighbours do not.
disk_only = pytest.mark.parametrize("site", ["disk"], indirect=True)


def failures_file(name):
    """Where a deployment's failed attempts are listed."""
    return f".mlflow-triton.{name}.failures.json"


class Store:
    def traces(self, name):
        """A digest for each path that has the name in it."""
        return {path: digest for path, digest in self.contents().items() if name in path}

    def snapshot(self, name):
        """The same without the lists of failed attempts, which a failure extends."""
        return {path: digest for path, digest in self.traces(name).items() if not fnmatch(path, failures_file("*"))}


class Disk(Store):
    def __init__(self, folder):
        self.folder = folder
        self.address = str(folder)

    def write(self, files):
        write_files(self.folder, files)

    def contents(self):
        return tree(self.folder)


class Bucket(Store):
    def __init__(self, endpoint):
        self.s3 = boto3.client("s3", endpoint_url=endpoint)
        self.bucket = f"b{uuid.uuid4().hex[:8]}"
        self.address = f"s3://{endpoint}/{self.bucket}/models"
        self.s3.create_bucket(Bucket=self.bucket)

    def write(self, files):
        def put(key):
            self.s3.put_object(Bucket=self.bucket, Key=f"models/{key}", Body=files[key])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, files))

    def contents(self):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        items = [item for page in pages for item in page.get("Contents", ())]
        return {item["Key"].removeprefix("models/"): item["ETag"] for item in items}


@contextlib.contextmanager
def open_site(request, kind):
    """A server of its own, whose repository (`kind` is "disk" or "s3") is its attribute `store`."""
    if kind == "disk":
        store = Disk(request.getfixturevalue("tmp_path_factory").mktemp("site"))
    else:
        store = Bucket(request.getfixturevalue("s3_endpoint"))
    with Triton(store.address) as server:
        server.store = store
        yield server


@contextlib.contextmanager
def traffic(client, name):
    """Call a scaling model without pause. Yields the set of factors seen. A failed request fails the test.

    test_callers.py shows that no request waits for a load, which a timeout here could not tell from a busy machine.
    """
    seen = set()
    done = threading.Event()

    def call():
        while not done.wait(0.01):
            seen.add(factor_of(client, name))

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            yield seen
        finally:
            done.set()
        for caller in callers:
            caller.result()


def unused_name():
    return f"m{uuid.uuid4().hex[:8]}"
