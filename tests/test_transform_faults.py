"""`transform` when the model, its release or its output is disturbed, and what it writes and prints."""

import contextlib
import gc
import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.forks import cli, spawn
from support.models import THIS_PYTHON, python_backend, save_bundle, save_pyfunc, scale_config, write_files
from support.proxy import proxy
from support.servers import eventually
from support.stores import Bucket

from mlflow_triton import embedded
from mlflow_triton.batch import tables, transform
from mlflow_triton.batch.options import TransformOptions
from mlflow_triton.cli.common import print_table
from mlflow_triton.deployments import TritonPlugin
from mlflow_triton.errors import InvalidInput, InvalidState, ModelFailed, NotFound
from mlflow_triton.inference import results

ONE_ROW_A_REQUEST = {"max_payload_mb": 9 / 2**20, "concurrency": 1}
ROWS = "".join(f"{n},0,0,0\n" for n in range(1, 5))


def scaling(folder, factor, check="pass"):
    code = python_backend(f"import os\n{check}\noutputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}")
    return save_bundle(folder, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})


@contextlib.contextmanager
def around_requests(server, before=None, after=None):
    """A target that runs `before[n]` and `after[n]` around the nth inference, counted from 1."""

    def handle(request):
        number = sum("infer" in path for path, *_ in front.seen) if "infer" in request.path else 0
        (before or {}).get(number, int)()
        reply = request.forward()
        (after or {}).get(number, int)()
        request.reply(*reply)

    with proxy(server.address, handle) as front:
        yield f"triton://{front.address}"


@pytest.fixture(scope="module")
def down(zoo, tmp_path_factory):
    """The models `fragile` and `exemplary` fail while this file exists, and on negative and missing numbers."""
    folder = tmp_path_factory.mktemp("fragile")
    check = f"assert not os.path.exists('{folder}/down') and (inputs['INPUT0'] >= 0).all()"
    zoo.client().create_deployment("fragile", scaling(folder, 1, check))
    body = f"assert not os.path.exists('{folder}/down') and (model_input.x >= 0).all()\nreturn model_input"
    model = save_pyfunc(folder, body, input_example=pd.DataFrame({"x": [1.0]}))
    zoo.client().create_deployment("exemplary", model, config=THIS_PYTHON)
    return folder / "down"


@pytest.fixture
def run(zoo, tmp_path):
    def run(name, files, **options):
        """`files` None leaves the input as it is."""
        source = write_files(tmp_path / "in", files or {})
        return transform(name, source, tmp_path / "out", **{"target": f"triton://{zoo.address}", **options})

    run.output = lambda name: (tmp_path / "out" / f"{name}.out").read_text()
    return run


@pytest.fixture
def outage(down):
    yield down
    down.unlink(missing_ok=True)


@pytest.mark.parametrize(("name", "content"), [("fragile", ROWS), ("exemplary", "x\n1\n2\n3\n4\n")])
def test_an_outage_stops_the_job_and_a_rerun_scores_the_rows(run, outage, name, content):
    outage.touch()
    with pytest.raises(ModelFailed, match="has not answered any record"):
        run(name, {"a.csv": content}, on_error="skip")
    outage.unlink()
    run(name, None, on_error="skip")
    assert run.output("a.csv") == content


def test_an_outage_that_starts_midway_stops_the_job(run, zoo, outage):
    with around_requests(zoo, before={3: outage.touch}) as target, pytest.raises(ModelFailed, match="now fails on"):
        run("fragile", {"a.csv": ROWS}, on_error="skip", target=target, **ONE_ROW_A_REQUEST)


def test_an_outage_that_ends_rejects_nothing(run, zoo, outage):
    outage.touch()
    with around_requests(zoo, before={5: outage.unlink}) as target:
        run("fragile", {"a.csv": ROWS}, on_error="skip", target=target, **ONE_ROW_A_REQUEST)
    assert run.output("a.csv") == ROWS


@pytest.mark.parametrize(
    ("name", "files"), [("fragile", {"a.csv": "-1,0,0,0\n", "b.csv": ROWS}), ("exemplary", {"a.csv": "x\n-1\n"})]
)
def test_a_file_of_bad_records_is_no_outage_if_the_model_answers_something_else(run, down, name, files):
    assert run(name, files, on_error="skip", concurrency=1).rejected == 1


def test_a_new_file_of_bad_records_beside_finished_ones_is_no_outage(run, down):
    run("fragile", {"a.csv": ROWS}, on_error="skip")
    assert run("fragile", {"b.csv": "-1,0,0,0\n"}, on_error="skip").rejected == 1


def test_parquet_output_is_whole_when_a_file_is_scored_again(run, zoo, outage, tmp_path):
    outage.touch()
    with around_requests(zoo, before={5: outage.unlink}) as target:
        run("fragile", {"a.csv": ROWS}, on_error="skip", accept="parquet", target=target, **ONE_ROW_A_REQUEST)
    gc.collect()
    assert (tmp_path / "out/a.csv.out").read_bytes().count(b"PAR1") == 2
    assert [row[0] for row in pd.read_parquet(tmp_path / "out/a.csv.out")["OUTPUT0"]] == [1, 2, 3, 4]


def test_servers_behind_a_load_balancer_may_have_been_loaded_apart(run, zoo, changing):
    def handle(request):
        status, body, headers = request.forward()
        if request.path.endswith("/config"):
            config = json.loads(body)
            config["parameters"]["mlflow_triton_load"]["string_value"] = str(next(turns))
            body = json.dumps(config).encode()
        request.reply(status, body, headers)

    turns = itertools.count()
    with proxy(zoo.address, handle) as front:
        assert run("changing", {"a.csv": ROWS}, target=f"triton://{front.address}").files[0].releases == [changing[0]]


def test_results_in_another_order_are_refused():
    ranked = pd.DataFrame({"x": [1.0, 3, 2]}).sort_values("x")
    with pytest.raises(InvalidState, match="records in another order"):
        tables.from_answer(ranked, 3)
    assert tables.from_answer(ranked.rename_axis("id"), 3)["x"].to_pylist() == [1, 2, 3]


def test_a_job_follows_the_embedded_server_to_its_new_port(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRITON_HOME", str(tmp_path / "home"))
    gate = tmp_path / "gate"
    wait = f"open('{gate}.reached', 'w').close()\nwhile not os.path.exists('{gate}'): time.sleep(0.05)"
    source = write_files(tmp_path / "in", {"a.csv": ROWS})
    try:
        TritonPlugin("triton:/local").create_deployment("m", scaling(tmp_path, 1, wait))
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(transform, "m", source, tmp_path / "out", target="triton:/local")
            eventually(gate.with_suffix(".reached").exists)
            os.kill(embedded.running(tmp_path / "home").pid, signal.SIGKILL)
            gate.touch()
        assert job.result().rows == 4
    finally:
        embedded.stop(tmp_path / "home")


def test_a_row_without_values_is_scored(run):
    assert run("rows", {"a.csv": "1,2,3\n,,\n4,5,6\n"}).rows == 3


def test_a_row_without_values_that_the_model_refuses_is_skipped_with_a_warning(run, down, caplog):
    assert run("fragile", {"a.csv": "1,0,0,0\n,,,\n2,0,0,0\n"}).rows == 2
    assert "a.csv: Skipped 1 line without values" in caplog.text


@pytest.fixture(scope="module")
def changing(zoo, tmp_path_factory):
    """The ids of the live release of `changing`, which multiplies by 10, and of a kept one, by 20."""
    client, folder = zoo.client(), tmp_path_factory.mktemp("changing")
    other = client.create_deployment("changing", scaling(folder, 20))["release"]
    live = client.update_deployment("changing", scaling(folder, 10))["release"]
    return live, other, lambda release: lambda: client.rollback_deployment("changing", release)


def firsts(output):
    return [int(line.partition(",")[0]) for line in output.splitlines()]


def test_rows_of_a_release_that_came_and_went_during_a_request_are_scored_again(run, zoo, changing):
    live, other, switch_to = changing
    with around_requests(zoo, before={2: switch_to(other)}, after={2: switch_to(live)}) as target:
        summary = run("changing", {"a.csv": ROWS}, target=target, **ONE_ROW_A_REQUEST)
    assert firsts(run.output("a.csv")) == [10, 20, 30, 40]
    assert summary.files[0].releases == [live]


def test_a_file_with_rows_of_a_withdrawn_release_says_so_and_is_scored_again(run, zoo, changing):
    live, other, switch_to = changing
    with around_requests(zoo, before={2: switch_to(other), 4: switch_to(live)}) as target:
        summary = run("changing", {"a.csv": ROWS}, target=target, **ONE_ROW_A_REQUEST)
    assert firsts(run.output("a.csv")) == [10, 40, 30, 40]
    assert f"Release {live} and {other} scored every file." in str(summary)
    assert "Run the job again" in summary.files[0].warnings[0]
    run("changing", None, **ONE_ROW_A_REQUEST)
    assert firsts(run.output("a.csv")) == [10, 20, 30, 40]


def test_replicas_with_different_releases_are_both_named(run, zoo, triton, changing, tmp_path):
    elsewhere = triton.client().create_deployment("changing", scaling(tmp_path, 30))["release"]
    summary = run("changing", {"a.csv": ROWS}, target=f"triton://{zoo.address},{triton.address}", **ONE_ROW_A_REQUEST)
    factors = [value // row for row, value in enumerate(firsts(run.output("a.csv")), 1)]
    assert dict(zip(summary.files[0].releases, dict.fromkeys(factors))) == {changing[0]: 10, elsewhere: 30}


def test_the_options_digest_is_the_one_in_state_of_format_1():
    assert (
        TransformOptions(name="m", input="a", output="b").digest()
        == "6b7fbd0e566cf9601a0b735a3c6fd61c6125a4d68bd229550300bcd93b607dd4"
    )


def test_another_encoding_scores_the_file_again(run):
    files = {"a.csv": "in_n,in_x,in_s\n1,1,Łódź\n".encode("cp1250")}
    run("table", files)
    run("table", None, encoding="cp1250")
    assert "Łódź" in run.output("a.csv")


def test_an_unknown_encoding_is_refused(run):
    with pytest.raises(InvalidInput, match="There is no encoding 'zlib'"):
        run("rows", {"a.csv": "1,2,3\n"}, encoding="zlib")


@pytest.fixture(params=["folder", "s3"])
def output(request, tmp_path):
    return tmp_path / "out" if request.param == "folder" else Bucket(request.getfixturevalue("s3_endpoint")).address


@contextlib.contextmanager
def held_request(zoo):
    """A target whose first inference waits for the end of the block, and the event of its arrival."""
    arrived, ended = threading.Event(), threading.Event()

    def wait():
        arrived.set()
        ended.wait()

    with around_requests(zoo, before={1: wait}) as target:
        try:
            yield target, arrived, ended
        finally:
            ended.set()


def test_a_second_transform_to_one_output_is_refused(zoo, tmp_path, output):
    source = write_files(tmp_path / "in", {"a.csv": "1,2,3\n"})
    with ThreadPoolExecutor(1) as pool, held_request(zoo) as (target, arrived, ended):
        first = pool.submit(transform, "rows", source, output, target=target)
        assert arrived.wait(60)
        with pytest.raises(InvalidState, match="Another transform is writing to"):
            transform("rows", source, output, target=target)
        ended.set()
        assert first.result().rows == 1


def test_a_killed_transform_does_not_block_the_next(zoo, tmp_path, output):
    source = write_files(tmp_path, {"log": "", "a.csv": "1,2,3\n"}) / "a.csv"
    with held_request(zoo) as (target, arrived, _):
        words = ["mlflow-triton", "transform", "rows", "--input", source, "--output", output, "-t", target]
        job = spawn(words, {}, tmp_path / "log", tmp_path / "log")
        assert arrived.wait(60)
        job.kill()
        job.join()
        assert transform("rows", source, output, target=target).rows == 1


KEPT = pd.DataFrame({"=id": ["=1+1", "@x", "-1.5e-3"], "a": 1.0, "b": 2.0, "c": 3.0})


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": KEPT.to_csv(index=False)},
        {"a.jsonl": KEPT.to_json(orient="records", lines=True)},
        {"a.parquet": KEPT.to_parquet()},
        {"a.parquet": KEPT.astype({"=id": "category"}).to_parquet()},
    ],
    ids=["csv", "jsonl", "parquet", "categories"],
)
def test_a_kept_column_holds_no_formula(run, files):
    run("rows", files, keep=["=id"], accept="csv")
    cells = [line.partition(",")[0].strip('"') for line in run.output(*files).splitlines()]
    assert cells == ["'=id", "'=1+1", "'@x", "-1.5e-3"]


def test_a_flag_leaves_formulas_as_they_are(zoo, tmp_path):
    source = write_files(tmp_path, {"a.csv": KEPT.to_csv(index=False)}) / "a.csv"
    words = ["--input", source, "--output", tmp_path, "--keep", "=id", "--no-escape-formulas"]
    cli("mlflow-triton", "transform", "rows", *words, env=zoo.env)
    assert pd.read_csv(tmp_path / "a.csv.out")["=id"].tolist() == KEPT["=id"].tolist()


def strict(content):
    return json.loads(content, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.mark.parametrize(
    ("accept", "expected"), [("jsonl", {"out": [None, None, 1]}), ("json", [{"out": [None, None, 1]}])]
)
def test_json_outputs_are_json(run, accept, expected):
    run("rows", {"a.csv": "a,b,c\nnan,inf,1\n"}, accept=accept)
    assert strict(run.output("a.csv")) == expected


def test_to_json_is_json():
    result = results.Predictions(predictions={"a": np.array([np.nan, -np.inf, 0.1]), "b": [float("nan"), "NaN"]})
    assert strict(result.to_json()) == {"predictions": {"a": [None, None, 0.1], "b": [None, "NaN"]}}


@pytest.mark.parametrize("value", [pd.DataFrame([[1, 2]], columns=["a", "a"]), {1: "a", "1": "b"}])
def test_to_json_drops_no_value_whose_name_is_taken(value):
    with pytest.raises(InvalidState, match="has a name twice"):
        results.Predictions(predictions=value).to_json()


@pytest.mark.parametrize(
    ("value", "written"), [(np.longdouble(0.5), 0.5), (scipy.sparse.dok_matrix(np.eye(2)), [[1, 0], [0, 1]])]
)
def test_to_json_of_rare_types(value, written):
    assert strict(results.Predictions(predictions=value).to_json()) == {"predictions": written}


def test_predict_takes_an_encoding_and_prints_json(zoo, tmp_path):
    file = write_files(tmp_path, {"a.csv": "in_n,in_x,in_s\n1,,Łódź\n".encode("cp1250")}) / "a.csv"
    printed = cli("mlflow-triton", "predict", "table", file, "--encoding", "cp1250", env=zoo.env).stdout
    assert strict(printed) == {"outputs": {"out_n": [[1]], "out_x": [[None]], "out_s": [["Łódź"]]}}


def test_file_names_cannot_drive_the_terminal(run, caplog):
    summary = run("rows", {"\x1b]0;a\x07.csv": "1,2,3\nx,2,3\n,,\n", "\x1b[2J.doc": ""}, on_error="skip")
    printed = f"{summary} {' '.join(caplog.messages)}"
    assert "\x1b" not in printed
    assert printed.count("\\x1b") == 3


def test_table_cells_cannot_drive_the_terminal(capsys):
    print_table(["NOTE"], [["\x1b]0;title\x07\x9b2J"]])
    assert capsys.readouterr().out == "NOTE\n\\x1b]0;title\\x07\\x9b2J\n"


def test_a_spreadsheet_is_called_one(run):
    with pytest.raises(NotFound, match="a.xlsx: it is a spreadsheet. Save it as CSV"):
        run("rows", {"a.xlsx": b"PK\x03\x04"})


def test_a_models_own_words_about_rows_are_not_rewritten():
    said = "The model raised ValueError: all is well, but row 0 holds a secret."
    assert results.renumbered(said, 8) == said
    assert results.unnumbered(said) == said
