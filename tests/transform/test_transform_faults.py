"""`transform` when the model, its release, its server or its output is disturbed."""

import contextlib
import gc
import itertools
import json
import os
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from support.forks import spawn
from support.models import THIS_PYTHON, python_backend, save_bundle, save_pyfunc, scale_config, write_files
from support.proxy import proxy
from support.servers import Triton, eventually
from support.stores import Bucket

from mlflow_triton import Settings, TritonPlugin, embedded, transform
from mlflow_triton.errors import InvalidState, ModelFailed

ONE_ROW_A_REQUEST = {"max_payload_mb": 9 / 2**20, "concurrency": 1}
ROWS = "".join(f"{n},0,0,0\n" for n in range(1, 5))
THREE_FILES = {f"{n}.csv": f"{n},0,0,0\n" for n in (1, 2, 3)}


def scaling(folder, factor, check="pass"):
    code = python_backend(f"import os\n{check}\noutputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}")
    return save_bundle(folder, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})


def first_column(path):
    return [int(line.partition(",")[0]) for line in path.read_text().splitlines()]


@contextlib.contextmanager
def around_requests(server, before=None, after=None):
    """A target that runs `before[n]` and `after[n]` around the nth inference, counted from 1."""

    def handle(request):
        number = sum("infer" in path for path, *_ in front.seen) if "infer" in request.path else 0
        if before and number in before:
            before[number]()
        reply = request.forward()
        if after and number in after:
            after[number]()
        request.reply(*reply)

    with proxy(server.address, handle) as front:
        yield f"triton://{front.address}"


@pytest.fixture(scope="module")
def outage_file(tmp_path_factory):
    return tmp_path_factory.mktemp("outage") / "down"


@pytest.fixture
def outage(outage_file):
    """The models `fragile` and `with_example` fail while this file exists."""
    yield outage_file
    outage_file.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def fragile(zoo, outage_file):
    """A model without an input example, which fails on negative and missing numbers."""
    check = f"assert not os.path.exists('{outage_file}') and (inputs['INPUT0'] >= 0).all()"
    return zoo.client().create_deployment("fragile", scaling(outage_file.parent, 1, check))["name"]


@pytest.fixture(scope="module")
def with_example(zoo, outage_file):
    body = f"assert not os.path.exists('{outage_file}') and (model_input.x >= 0).all()\nreturn model_input"
    model = save_pyfunc(outage_file.parent, body, input_example=pd.DataFrame({"x": [1.0]}))
    return zoo.client().create_deployment("with_example", model, config=THIS_PYTHON)["name"]


@pytest.mark.parametrize(
    ("model", "content"),
    [("fragile", ROWS), pytest.param("with_example", "x\n1\n2\n3\n4\n", marks=pytest.mark.extended)],
    ids=["fragile", "with_example"],
)
def test_an_outage_stops_the_job_and_a_rerun_scores_the_rows(request, run, out, outage, model, content):
    name = request.getfixturevalue(model)
    outage.touch()
    with pytest.raises(ModelFailed, match="has not answered any record"):
        run(name, {"a.csv": content}, on_error="skip")
    outage.unlink()
    run(name, {}, on_error="skip")
    assert (out / "a.csv.out").read_text() == content


def test_an_outage_that_starts_midway_stops_the_job(run, zoo, fragile, outage):
    with around_requests(zoo, before={3: outage.touch}) as target, pytest.raises(ModelFailed, match="now fails on"):
        run(fragile, {"a.csv": ROWS}, on_error="skip", target=target, **ONE_ROW_A_REQUEST)


def test_an_outage_that_ends_rejects_nothing(run, out, zoo, fragile, outage):
    outage.touch()
    with around_requests(zoo, before={5: outage.unlink}) as target:
        run(fragile, {"a.csv": ROWS}, on_error="skip", target=target, **ONE_ROW_A_REQUEST)
    assert (out / "a.csv.out").read_text() == ROWS


def test_parquet_output_is_whole_when_a_file_is_scored_again(run, out, zoo, fragile, outage):
    outage.touch()
    with around_requests(zoo, before={5: outage.unlink}) as target:
        run(fragile, {"a.csv": ROWS}, on_error="skip", accept="parquet", target=target, **ONE_ROW_A_REQUEST)
    gc.collect()
    assert (out / "a.csv.out").read_bytes().count(b"PAR1") == 2
    assert [row[0] for row in pd.read_parquet(out / "a.csv.out")["OUTPUT0"]] == [1, 2, 3, 4]


def test_a_file_of_bad_records_is_no_outage_if_the_model_answers_another_file(run, fragile):
    assert run(fragile, {"a.csv": "-1,0,0,0\n", "b.csv": ROWS}, on_error="skip", concurrency=1).rejected == 1


@pytest.mark.extended
def test_a_file_of_bad_records_is_no_outage_if_the_model_answers_its_example(run, with_example):
    assert run(with_example, {"a.csv": "x\n-1\n"}, on_error="skip").rejected == 1


def test_a_new_file_of_bad_records_beside_finished_ones_is_no_outage(run, fragile):
    run(fragile, {"a.csv": ROWS}, on_error="skip")
    assert run(fragile, {"b.csv": "-1,0,0,0\n"}, on_error="skip").rejected == 1


def test_a_row_without_values_that_the_model_refuses_is_skipped_with_a_warning(run, fragile, caplog):
    assert run(fragile, {"a.csv": "1,0,0,0\n,,,\n2,0,0,0\n"}).rows == 2
    assert "a.csv: Skipped 1 line without values" in caplog.text


@pytest.fixture(scope="module")
def releases(zoo, tmp_path_factory):
    """The model `changing` has a live release that multiplies by 10, and a kept one that multiplies by 20."""
    client = zoo.client()
    folder = tmp_path_factory.mktemp("changing")
    kept = client.create_deployment("changing", scaling(folder, 20))["release"]
    live = client.update_deployment("changing", scaling(folder, 10))["release"]
    return types.SimpleNamespace(
        live=live,
        kept=kept,
        switch=lambda: client.rollback_deployment("changing", kept),
        switch_back=lambda: client.rollback_deployment("changing", live),
    )


def test_servers_behind_a_load_balancer_may_have_been_loaded_apart(run, zoo, releases):
    def handle(request):
        status, body, headers = request.forward()
        if request.path.endswith("/config"):
            config = json.loads(body)
            config["parameters"]["mlflow_triton_load"]["string_value"] = str(next(turns))
            body = json.dumps(config).encode()
        request.reply(status, body, headers)

    turns = itertools.count()
    with proxy(zoo.address, handle) as front:
        summary = run("changing", {"a.csv": ROWS}, target=f"triton://{front.address}")
    assert summary.files[0].releases == [releases.live]


@pytest.mark.extended
def test_rows_of_a_release_that_came_and_went_during_a_request_are_scored_again(run, out, zoo, releases):
    with around_requests(zoo, before={2: releases.switch}, after={2: releases.switch_back}) as target:
        summary = run("changing", {"a.csv": ROWS}, target=target, **ONE_ROW_A_REQUEST)
    assert first_column(out / "a.csv.out") == [10, 20, 30, 40]
    assert summary.files[0].releases == [releases.live]


@pytest.fixture(scope="module")
def mixed(zoo, releases, tmp_path_factory):
    """A job during which the kept release was live for a while, and then its rerun."""
    folder = tmp_path_factory.mktemp("mixed")
    source = write_files(folder / "in", {"a.csv": ROWS})
    with around_requests(zoo, before={2: releases.switch, 4: releases.switch_back}) as target:
        summary = transform("changing", source, folder, target=target, **ONE_ROW_A_REQUEST)
        values = first_column(folder / "a.csv.out")
        transform("changing", source, folder, target=target, **ONE_ROW_A_REQUEST)
    return types.SimpleNamespace(summary=summary, values=values, after_rerun=first_column(folder / "a.csv.out"))


def test_a_request_during_which_the_release_changes_is_sent_again(mixed):
    assert mixed.values == [10, 40, 30, 40]


def test_the_summary_names_every_release_that_scored_a_file(mixed, releases):
    assert f"Release {releases.live} and {releases.kept} scored every file." in str(mixed.summary)


def test_a_file_with_rows_of_two_releases_gets_a_warning(mixed):
    assert "Run the job again" in mixed.summary.files[0].warnings[0]


def test_a_rerun_scores_such_a_file_with_one_release(mixed):
    assert mixed.after_rerun == [10, 20, 30, 40]


@pytest.mark.extended
def test_a_finished_file_is_scored_again_once_another_release_is_live(run, out, releases, request):
    run("changing", {"a.csv": ROWS})
    releases.switch()
    request.addfinalizer(releases.switch_back)
    run("changing", {})
    assert first_column(out / "a.csv.out") == [20, 40, 60, 80]


@pytest.mark.extended
def test_the_summary_says_which_files_each_release_scored(run, zoo, releases, request):
    request.addfinalizer(releases.switch_back)
    with around_requests(zoo, after={2: releases.switch}) as target:
        summary = run("changing", THREE_FILES, target=target, concurrency=1)
    assert f"Release {releases.live} scored 1.csv.\nRelease {releases.kept} scored 2.csv, 3.csv." in str(summary)


@pytest.mark.extended
def test_replicas_with_different_releases_are_both_named(run, out, zoo, triton, releases, tmp_path):
    elsewhere = triton.client().create_deployment("changing", scaling(tmp_path, 30))["release"]
    summary = run("changing", {"a.csv": ROWS}, target=f"triton://{zoo.address},{triton.address}", **ONE_ROW_A_REQUEST)
    factors = [value // row for row, value in enumerate(first_column(out / "a.csv.out"), 1)]
    assert dict(zip(summary.files[0].releases, dict.fromkeys(factors))) == {releases.live: 10, elsewhere: 30}


def waiting_for(gate):
    """Code for a model that says when it has a request, and answers once the file `gate` exists."""
    return f"open('{gate}.reached', 'w').close()\nwhile not os.path.exists('{gate}'): time.sleep(0.05)"


@pytest.mark.extended
def test_a_job_waits_for_a_server_that_restarts(tmp_path, out):
    gate = tmp_path / "gate"
    source = write_files(tmp_path / "in", {"a.csv": ROWS})
    with ThreadPoolExecutor(1) as pool, Triton(tmp_path / "repository") as server:
        server.client().create_deployment("m", scaling(tmp_path, 10, waiting_for(gate)))
        job = pool.submit(transform, "m", source, out, target=f"triton://{server.address}")
        eventually(gate.with_suffix(".reached").exists)
        server.stop()
        gate.touch()
        server.start()
        job.result()
    assert first_column(out / "a.csv.out") == [10, 20, 30, 40]


@pytest.mark.extended
def test_a_job_follows_the_embedded_server_to_its_new_port(tmp_path, out, request):
    gate = tmp_path / "gate"
    source = write_files(tmp_path / "in", {"a.csv": ROWS})
    settings = Settings(home=tmp_path / "home")
    request.addfinalizer(lambda: embedded.stop(settings.home))
    TritonPlugin("triton:/local", settings).create_deployment("m", scaling(tmp_path, 1, waiting_for(gate)))
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(transform, "m", source, out, target="triton:/local", settings=settings)
        eventually(gate.with_suffix(".reached").exists)
        os.kill(embedded.running(settings.home).pid, signal.SIGKILL)
        gate.touch()
    assert job.result().rows == 4


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.extended)])
def output(request, out):
    return out if request.param == "folder" else Bucket(request.getfixturevalue("s3_endpoint")).address


@contextlib.contextmanager
def held_request(zoo, number):
    """A target whose nth inference waits for the end of the block, and the event of its arrival."""
    arrived = threading.Event()
    released = threading.Event()

    def wait():
        arrived.set()
        released.wait()

    with around_requests(zoo, before={number: wait}) as target:
        try:
            yield types.SimpleNamespace(target=target, arrived=arrived, release=released.set)
        finally:
            released.set()


def test_a_second_transform_to_one_output_is_refused(zoo, tmp_path, output):
    source = write_files(tmp_path / "in", {"a.csv": "1,2,3\n"})
    with ThreadPoolExecutor(1) as pool, held_request(zoo, 1) as held:
        first = pool.submit(transform, "rows", source, output, target=held.target)
        assert held.arrived.wait(60)
        with pytest.raises(InvalidState, match="Another transform is writing to"):
            transform("rows", source, output, target=held.target)
        held.release()
        assert first.result().rows == 1


def kill_in_second_file(zoo, tmp_path, output):
    """Returns the input folder, which has three files."""
    source = write_files(tmp_path / "in", {f"{n}.csv": "1,2,3\n" for n in (1, 2, 3)})
    log = write_files(tmp_path, {"log": ""}) / "log"
    with held_request(zoo, 2) as held:
        flags = ["--input", source, "--output", output, "--concurrency", 1, "-t", held.target]
        job = spawn(["mlflow-triton", "transform", "rows", *flags], {}, log, log)
        assert held.arrived.wait(60)
        job.kill()
        job.join()
    return source


def test_a_killed_transform_leaves_only_whole_outputs(zoo, tmp_path, out):
    kill_in_second_file(zoo, tmp_path, out)
    assert [path.name for path in out.glob("*.out")] == ["1.csv.out"]


def test_the_next_run_goes_on_where_a_killed_one_stopped(zoo, tmp_path, output):
    source = kill_in_second_file(zoo, tmp_path, output)
    summary = transform("rows", source, output, target=f"triton://{zoo.address}")
    assert [file.skipped for file in summary.files] == [True, False, False]
