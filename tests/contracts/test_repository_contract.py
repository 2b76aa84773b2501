"""What every kind of repository must do.

Each row of `SCHEMES` needs a fixture `<scheme>_address` here, which gives the address of a new, empty place.
"""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.forks import Process
from support.killing import die_holding_the_lock
from support.servers import Triton
from support.stores import Bucket

from mlflow_triton.errors import InvalidInput, NotFound
from mlflow_triton.record import CANDIDATE, JOURNAL, RECORD, side_name
from mlflow_triton.repositories import open_repository, prepare
from mlflow_triton.repositories.protocol import Busy
from mlflow_triton.repositories.schemes import SCHEMES
from mlflow_triton.settings import Settings

FILES = {"config.pbtxt": b"config", "1/model.bin": b"\xff\0weights", "1/a b/ü+%.txt": b"", "1/empty/": b""}
FIRST = "r1-0000000a"
SECOND = "r2-0000000b"


@pytest.fixture
def file_address(tmp_path):
    return f"file://{tmp_path}/models"


@pytest.fixture
def s3_address(s3_endpoint):
    return Bucket(s3_endpoint).address


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] if name == "s3" else []) for name in SCHEMES])
def address(request):
    return request.getfixturevalue(f"{request.param}_address")


def opened(address):
    return contextlib.closing(open_repository(address, Settings()))


@pytest.fixture
def repository(address):
    prepare(address, Settings())
    with opened(address) as each:
        yield each


@pytest.fixture
def rival(address, repository):
    """The same repository, as another client sees it."""
    with opened(address) as each:
        yield each


def contents(files):
    """The bytes of each source."""
    return {path: b"" if path.endswith("/") else read(source) for path, source in files.items()}


def read(source):
    return source.read_bytes() if isinstance(source, Path) else source


def is_kept(repository, name, release):
    try:
        with repository.archived(name, release):
            return True
    except NotFound:
        return False


def test_an_unknown_scheme_is_refused_with_those_that_exist():
    with pytest.raises(InvalidInput, match="must be a path or .*s3://.*, not ftp://"):
        open_repository("ftp://models", Settings())


def test_triton_starts_on_a_prepared_repository(address):
    with Triton(prepare(address, Settings())) as server:
        assert server.ready()


def test_a_new_repository_has_no_names(repository):
    assert repository.names() == []


def test_preparing_again_keeps_the_models(repository, address):
    repository.put("m", FILES)
    prepare(address, Settings())
    assert repository.read("m", "config.pbtxt") == b"config"


def test_a_models_location_is_below_the_repositorys(repository):
    assert repository.location("m") == f"{repository.location()}/m"


def test_a_call_after_close_works(repository):
    repository.put("m", FILES)
    repository.close()
    assert repository.names() == ["m"]


class TestFiles:
    def test_names_are_sorted(self, repository):
        for name in ("b", "a.1", "a"):
            repository.put(name, {"file": b""})
        assert repository.names() == ["a", "a.1", "b"]

    def test_our_own_files_are_no_names(self, repository):
        """Triton would take them for models."""
        repository.put("m", FILES)
        with repository.lock("m", 0):
            repository.archive("m", FIRST, FILES)
            repository.put_failures("m", b"[]")
            assert repository.names() == ["m"]

    def test_a_survey_has_each_record_and_journal_as_they_are_now(self, repository, rival):
        repository.put("a", {RECORD: b"1", **FILES})
        repository.put("a.1", {JOURNAL: b"{}", "z": b""})
        repository.put("b", FILES)
        assert rival.survey() == {"a": (b"1", False), "a.1": (None, True), "b": (None, False)}
        repository.put("a", {RECORD: b"2"})
        assert rival.survey()["a"].record == b"2"

    @pytest.mark.extended
    def test_a_survey_sees_past_a_model_of_many_files(self, repository):
        repository.put("a", {RECORD: b"1", **{f"1/{number}": b"" for number in range(1001)}})
        repository.put("b", {RECORD: b"2"})
        assert repository.survey() == {"a": (b"1", False), "b": (b"2", False)}

    def test_files_have_their_sizes(self, repository):
        repository.put("m", FILES)
        assert repository.files("m") == {path: len(content) for path, content in FILES.items()}

    def test_the_record_the_journal_and_the_archive_are_not_listed(self, repository):
        repository.put("m", {RECORD: b"{}", JOURNAL: b"{}"})
        repository.archive("m", FIRST, FILES)
        assert repository.files("m") == {}

    def test_a_name_does_not_list_a_longer_names_files(self, repository):
        repository.put("m2", FILES)
        assert repository.files("m") == {}

    def test_a_source_may_be_a_file(self, repository, rival, tmp_path):
        (tmp_path / "source").write_bytes(b"weights")
        repository.put("m", {"1/model": tmp_path / "source"})
        assert rival.read("m", "1/model") == b"weights"

    def test_put_replaces_a_file(self, repository):
        repository.put("m", FILES)
        repository.put("m", {"config.pbtxt": b"new"})
        assert repository.read("m", "config.pbtxt") == b"new"

    def test_a_reader_sees_a_file_whole_while_it_is_replaced(self, repository, rival):
        versions = [bytes([number]) * (1 << 20) for number in range(8)]
        repository.put("m", {"file": versions[0]})
        with ThreadPoolExecutor(1) as pool:
            writes = [pool.submit(repository.put, "m", {"file": version}) for version in versions]
            while not writes[-1].done():
                is_whole = rival.read("m", "file") in versions
                assert is_whole
        assert rival.read("m", "file") == versions[-1]

    def test_only_the_stamp_of_a_file_that_is_written_changes(self, repository):
        repository.put("m", {"a": b"1", "b": b"1"})
        before = repository.stamps("m")
        repository.put("m", {"a": b"2"})
        assert [path for path, stamp in repository.stamps("m").items() if stamp != before[path]] == ["a"]

    def test_put_leaves_the_other_files(self, repository):
        repository.put("m", FILES)
        repository.put("m", {"more": b""})
        assert repository.files("m").keys() == {*FILES, "more"}

    @pytest.mark.parametrize("path", ["nothing", "1", "config.pbtxt/below"])
    def test_what_is_no_file_reads_as_none(self, repository, path):
        repository.put("m", FILES)
        assert repository.read("m", path) is None

    def test_remove_leaves_no_folder_behind(self, repository):
        repository.put("m", FILES)
        repository.remove("m", [path for path in FILES if path.startswith("1/")])
        assert list(repository.files("m")) == ["config.pbtxt"]

    def test_remove_takes_a_path_that_is_gone(self, repository):
        repository.put("m", FILES)
        repository.remove("m", ["nothing"])
        assert repository.files("m").keys() == FILES.keys()

    def test_present_gives_the_files_as_sources(self, repository):
        repository.put("m", {**FILES, RECORD: b"{}"})
        with repository.present("m") as files:
            assert contents(files) == FILES


class TestArchive:
    def test_a_kept_release_comes_back_whole(self, repository, rival):
        repository.archive("m", FIRST, FILES)
        with rival.archived("m", FIRST) as files:
            assert contents(files) == FILES

    def test_archive_returns_sources_for_put(self, repository):
        repository.put("m", repository.archive("m", FIRST, FILES))
        with repository.present("m") as files:
            assert contents(files) == FILES

    def test_a_later_put_does_not_change_a_kept_release(self, repository):
        repository.put("m", repository.archive("m", FIRST, FILES))
        repository.put("m", {"1/model.bin": b"other"})
        with repository.archived("m", FIRST) as files:
            assert contents(files) == FILES

    def test_live_files_are_kept_whole_whether_large_or_small(self, repository, rival):
        files = {**FILES, "1/large": bytes(range(256)) * (36 << 10)}
        repository.put("m", {**files, "other": b""})
        assert not repository.is_archived("m", FIRST)
        repository.archive_present("m", FIRST, files)
        repository.remove("m", files)
        assert rival.is_archived("m", FIRST)
        with rival.archived("m", FIRST) as kept:
            is_whole = contents(kept) == files
        assert is_whole

    def test_prune_drops_the_releases_that_are_not_named(self, repository):
        repository.archive("m", FIRST, FILES)
        repository.archive("m", SECOND, FILES)
        repository.prune("m", [SECOND])
        assert not is_kept(repository, "m", FIRST)
        assert is_kept(repository, "m", SECOND)

    def test_prune_leaves_a_longer_names_releases(self, repository):
        repository.archive("m.more", FIRST, FILES)
        repository.prune("m", [])
        assert is_kept(repository, "m.more", FIRST)


class TestDelete:
    def test_it_begins_by_turning_the_record_into_a_journal(self, repository):
        repository.put("m", {RECORD: b"{}"})
        repository.begin_delete("m")
        assert repository.read("m", RECORD) is None
        assert repository.read("m", JOURNAL) is not None

    def test_destroy_removes_the_folder_and_the_archive(self, repository):
        repository.put("m", {**FILES, JOURNAL: b"{}"})
        repository.archive("m", FIRST, FILES)
        repository.destroy("m")
        assert repository.names() == []
        assert not is_kept(repository, "m", FIRST)

    def test_destroy_takes_no_other_name(self, repository):
        repository.put("m2", FILES)
        repository.destroy("m")
        assert repository.files("m2").keys() == FILES.keys()


class TestFailures:
    def test_the_last_list_is_read_back(self, repository):
        repository.put_failures("m", b"[1]")
        repository.put_failures("m", b"[2]")
        assert repository.read_failures("m") == b"[2]"

    def test_a_failed_create_leaves_no_name(self, repository):
        repository.put_failures("m", b"[1]")
        assert repository.names() == []

    def test_none_removes_the_list(self, repository):
        repository.put_failures("m", b"[1]")
        repository.put_failures("m", None)
        assert repository.read_failures("m") is None


class TestLock:
    def test_a_held_name_is_busy(self, repository, rival):
        with repository.lock("m", 0), pytest.raises(Busy), rival.lock("m", 0):
            pass

    def test_another_name_is_free(self, repository, rival):
        with repository.lock("m", 0), rival.lock("m.more", 0):
            repository.check_lock("m")
            rival.check_lock("m.more")

    def test_an_error_frees_the_name(self, repository, rival):
        with pytest.raises(ZeroDivisionError), repository.lock("m", 0):
            raise ZeroDivisionError
        with rival.lock("m", 0):
            rival.check_lock("m")

    def test_a_dead_holders_name_becomes_free(self, repository, address):
        holder = Process(target=die_holding_the_lock, args=[address, "m"])
        holder.start()
        holder.join()
        assert holder.exitcode == -signal.SIGKILL
        with repository.lock("m", 60):
            repository.check_lock("m")

    def test_threads_take_turns(self, repository):
        repository.put("m", {"count": b"0"})
        start = threading.Barrier(3)

        def increment(_):
            start.wait()
            with repository.lock("m", 60):
                count = int(repository.read("m", "count"))
                repository.put("m", {"count": b"%d" % (count + 1)})

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(increment, range(3)))
        assert repository.read("m", "count") == b"3"


def test_a_side_is_a_model_folder_until_it_is_removed(repository):
    side = side_name("m", CANDIDATE)
    repository.put("m", {RECORD: b"{}"})
    repository.add_side(side, {"1/model.py": b"code", "config.pbtxt": b"config"})
    repository.put(side, FILES)
    assert repository.names() == [side, "m"]
    assert repository.read(side, "1/model.py") == b"code"
    repository.remove_side(side, {"1/model.py": b"code"})
    assert repository.names() == ["m"]
    assert repository.files("m") == {}
