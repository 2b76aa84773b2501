"""What a transform relies on in each kind of storage. A new kind adds a case to the fixture `root`."""

import pytest
from support.stores import Bucket

from mlflow_triton import Settings
from mlflow_triton.batch.storage import open_storage
from mlflow_triton.batch.storage.schemes import SCHEMES
from mlflow_triton.repositories.protocol import Busy


@pytest.fixture(scope="module", params=["path", *SCHEMES])
def root(request, tmp_path_factory):
    if request.param == "path":
        return tmp_path_factory.mktemp("storage")
    if request.param == "s3":
        return Bucket(request.getfixturevalue("s3_endpoint")).address
    raise NotImplementedError(f"Give this fixture an empty {request.param} storage.")


@pytest.fixture
def address(root, name):
    return f"{root}/{name}"


def opened(address, is_input=False):
    return open_storage(address, Settings(), is_input)


@pytest.fixture
def storage(address):
    return opened(address)


def write(storage, path, content=b"abc"):
    with storage.writing(path) as file:
        file.write(content)


def test_what_was_written_is_read(storage):
    write(storage, "deep/é +%20.csv")
    with storage.reading("deep/é +%20.csv") as file:
        assert file.read() == b"abc"


def test_a_file_that_is_being_read_can_be_opened_again_by_its_name(storage):
    write(storage, "a")
    with storage.reading("a") as file, open(file.name, "rb") as again:
        assert again.read() == b"abc"


def test_files_are_listed_with_their_sizes_and_without_those_of_a_neighbour(storage, address):
    write(storage, "a")
    write(storage, "deep/b", b"")
    write(opened(f"{address}2"), "c")
    assert {file.path: file.size for file in storage.files()} == {"a": 3, "deep/b": 0}


def test_an_input_may_be_one_file(storage, address):
    write(storage, "a")
    write(storage, "ab")
    assert [file.path for file in opened(f"{address}/a", is_input=True).files()] == ["a"]


def test_the_stamp_changes_with_the_content(storage):
    write(storage, "a")
    (before,) = storage.files()
    write(storage, "a", b"xyz")
    assert storage.files()[0].stamp != before.stamp


def test_a_write_that_fails_leaves_the_old_file(storage):
    write(storage, "a")
    with pytest.raises(KeyError), storage.writing("a") as file:
        file.write(b"longer")
        raise KeyError
    assert storage.size("a") == 3


def test_a_removed_file_has_no_size_and_can_be_removed_again(storage):
    write(storage, "a")
    write(storage, "ab")
    storage.remove("a")
    assert storage.size("a") is None
    storage.remove("a")


def test_the_lock_keeps_others_out_while_it_is_held(storage, address):
    with storage.lock(), pytest.raises(Busy), opened(address).lock():
        pass
    with opened(address).lock():
        pass
