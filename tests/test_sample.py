"""Each (id, k) exactly once, one model per directory, and held-out sets counted across corrections."""

import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest
from support.common import wait_until, write_rows
from support.servers import (
    freeze_numbers,
    make_keys,
    read_stored_keys,
    read_stored_rows,
    run_cli,
    run_mock_server,
    start_cli,
)

from sif_nb.cli.sample_commands import SamplingFlags
from sif_nb.errors import SifError
from sif_nb.evaluate.freeze import freeze
from sif_nb.evaluate.grade import grade
from sif_nb.evaluate.ledger import count_holdout_users, get_ledger_path, read_ledger
from sif_nb.evaluate.manifest import read_manifest
from sif_nb.evaluate.report import report
from sif_nb.evaluate.results import read_grades
from sif_nb.evaluate.sample import evaluate, sample


@pytest.fixture
def server():
    with run_mock_server() as running:
        yield running


@pytest.fixture
def testset(tmp_path):
    return freeze_numbers(tmp_path, bucket_seeds=range(1250, 1260))


@pytest.fixture
def out_dir(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(testset, server, out_dir):
    def run_sample(directory=out_dir, testset=testset, function=sample, **options):
        return function(testset, server.model_name, directory, **{"base_url": server.url, "n": 2} | options)

    return run_sample


@pytest.fixture
def flags(testset, server, out_dir):
    return ["--testset", testset.path, "--out-dir", out_dir, "--base-url", server.url, "--k", 4]


def count_lines(directory, kind="samples"):
    return sum(path.read_bytes().count(b"\n") for path in directory.glob(f"{kind}_*.jsonl"))


def stall_server(server, after, model="toy"):
    """Make the server answer only `after` more requests for `model`, until the returned event is set."""
    release, semaphore = threading.Event(), threading.Semaphore(after)

    def block_request(request):
        if not (request["model"] == model and semaphore.acquire(blocking=False)):
            release.wait(300)

    server.on_sample = block_request
    return release


@pytest.mark.parametrize("command", [pytest.param("sample", marks=pytest.mark.slow), "eval"])
def test_kills_and_changed_shard_counts_leave_each_sample_once(command, flags, server, out_dir):
    for shard, answers in [("0/2", 3), ("0/3", 1), ("0/1", 5)]:
        # Each process asks for another alias of the model, so a killed one's late requests use up no answer.
        alias = f"./toy{'/' * int(shard[-1])}"
        expected_count, release = count_lines(out_dir) + answers, stall_server(server, answers, model=alias)
        process = start_cli(command, *flags, "--model", alias, "--shard", shard)
        wait_until(lambda expected_count=expected_count: count_lines(out_dir) == expected_count, process)
        process.kill()
        process.communicate()
        release.set()
        for path in out_dir.glob(f"*_{shard.replace('/', 'of')}_*.jsonl"):
            path.write_bytes(path.read_bytes() + b'{"id": "p0", "k": 3, "te')
    server.on_sample = lambda request: None
    processes = [start_cli(command, *flags, "--model", "toy", "--shard", f"{index}/2") for index in range(2)]
    for process in processes:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    assert read_stored_keys(out_dir) == make_keys(range(5), 4)
    if command == "eval":
        grades = [row for _, row in read_grades(out_dir)]
        assert sorted((row["id"], row["k"]) for row in grades) == make_keys(range(5), 4)
        assert all(row["passed"] == (row["k"] % 2 == 0) for row in grades)


def test_second_process_can_claim_only_other_ids(flags, server, run, out_dir, tmp_path):
    release = stall_server(server, 1)
    first = start_cli("sample", *flags, "--model", "toy", "--shard", "0/2")
    wait_until(lambda: count_lines(out_dir) == 1 and len(server.requests) == 12, first)
    server.on_sample = lambda request: None
    (tmp_path / "ids.txt").write_text("p1\np4\n")
    for overlap in ({"shard": "0/2"}, {"shard": "1/3"}, {"ids": tmp_path / "ids.txt"}):
        with pytest.raises(SifError, match="Another process is sampling"):
            run(**overlap)
    assert run(shard="1/2", n=4) == 8
    release.set()
    first.communicate()
    assert first.returncode == 0 and read_stored_keys(out_dir) == make_keys(range(5), 4)


def test_id_files_shards_and_larger_n_request_nothing_twice(run, server, out_dir, tmp_path):
    (tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbfp3 \r\n\r\np1\r\np3")
    assert [run(ids=tmp_path / "ids.txt"), run(shard="1/3"), run(shard="8/9"), run(n=3), run(n=1)] == [4, 2, 0, 9, 0]
    assert read_stored_keys(out_dir) == make_keys(range(5), 3) and len(server.requests) == 15
    assert read_manifest(out_dir).sets == {"dev": 3}


def test_shards_from_separate_disks_can_be_copied_together(run, tmp_path, out_dir):
    for index in range(3):
        run(tmp_path / f"node{index}", shard=f"{index}/3")
        shutil.copytree(tmp_path / f"node{index}", out_dir, dirs_exist_ok=True)
    assert run() == 0 and read_stored_keys(out_dir) == make_keys(range(5), 2)


@pytest.mark.parametrize("change", [{"temperature": 0.5}, {"seed": 7}, {"system": "Hi"}, {"chat_options": {"a": 1}}])
def test_directory_rejects_another_protocol(run, out_dir, change):
    run()
    before = {path: path.read_bytes() for path in out_dir.iterdir()}
    with pytest.raises(SifError, match=f"belongs to {next(iter(change))}"):
        run(n=3, **change)
    assert {path: path.read_bytes() for path in out_dir.iterdir()} == before


def test_bucket_seeds_are_rejected_even_as_n_grows(run):
    assert run(n=16) == 80
    for overlap in ({"n": 17}, {"seed": 1259}):
        with pytest.raises(SifError, match="also made the buckets"):
            run(**overlap)


def test_held_out_set_needs_final_and_counts_each_model_once(run, server, testset, out_dir, tmp_path):
    run(final=True)
    (tmp_path / "ids.txt").write_text("p5")
    for options in ({"sets": ["h_frontier"]}, {"ids": tmp_path / "ids.txt"}):
        with pytest.raises(SifError, match="--final"):
            run(**options)
    assert (
        read_stored_keys(out_dir) == make_keys(range(5), 2)
        and not read_ledger(testset.path)
        and not read_manifest(out_dir).touches
    )
    final = {"sets": ["h_frontier"], "final": True}
    run(shard="0/2", **final), run(tmp_path / "elsewhere", shard="1/2", **final), run(n=8, **final)
    assert len(read_ledger(testset.path)) == 1 and read_manifest(out_dir).sets == {"dev": 2, "h_frontier": 8}
    server.model_name = "another"
    run(tmp_path / "another", **final)
    assert count_holdout_users(testset) == {"h_frontier": 2}


def test_unwritable_ledger_leaves_the_use_in_the_manifest(run, testset, out_dir, capsys):
    ledger = get_ledger_path(testset.path)
    ledger.with_name(f".{ledger.name}.lock").mkdir()  # unlike a read-only folder, this stops root too
    assert run(sets=["h_frontier"], final=True) == 4
    assert "Cannot write" in capsys.readouterr().err
    assert count_holdout_users(testset, [read_manifest(out_dir)]) == {"h_frontier": 1}


def test_eval_reads_the_environment_and_grades_earlier_samples(run, testset, server, out_dir):
    run(shard="1/2", n=1)
    variables = {"MODEL": "toy", "OUT_DIR": out_dir, "SHARD": "1/2", "K": 3, "OPENAI_BASE_URL": server.url}
    result = run_cli("eval", "--testset", testset.path, **variables)
    assert result.returncode == 0, result.stderr
    assert read_stored_keys(out_dir) == read_stored_keys(out_dir, "grades") == make_keys([1, 3], 3)


def test_eval_grades_while_it_samples(testset, server, out_dir):
    def wait_for_a_grade(request):
        if len(server.requests) == 10:
            wait_until(lambda: count_lines(out_dir, "grades") > 0, timeout=60)

    server.on_sample = wait_for_a_grade
    assert evaluate(testset, "toy", out_dir, base_url=server.url, n=2, concurrency=1, retries=0, workers=1) == 10
    assert read_stored_keys(out_dir, "grades") == make_keys(range(5), 2)


def test_served_evaluation_imports_no_torch(testset, server, out_dir):
    code = (
        "import sys; from sif_nb.evaluate.sample import evaluate;"
        "evaluate(*sys.argv[1:4], base_url=sys.argv[4], n=1, workers=1); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, testset.path, "toy", out_dir, server.url], check=True)
    assert read_stored_keys(out_dir, "grades") == make_keys(range(5), 1)


def downgrade_to_format_1(directory, testset):
    """Remove from the manifest and the ledger what format 1 lacks."""
    manifest = json.loads((directory / "run.json").read_text())
    names = ("model", "model_id", "testset_sha256", "protocol", "sets", "seeds", "sent", "touches")
    (directory / "run.json").write_text(json.dumps({"format_version": 1} | {name: manifest[name] for name in names}))
    entries = [
        {name: value for name, value in entry.items() if name not in ("weights", "prompts")}
        for entry in read_ledger(testset.path)
    ]
    get_ledger_path(testset.path).write_text(json.dumps({"format_version": 1, "touches": entries}))


@pytest.mark.parametrize("format_version", [1, 2])
def test_corrected_answer_needs_new_grades_and_no_new_samples(run, server, testset, out_dir, tmp_path, format_version):
    options = {"sets": ["dev", "h_frontier"], "final": True, "workers": 1, "function": evaluate}
    assert run(**options) == 14
    if format_version == 1:
        downgrade_to_format_1(out_dir, testset)
    corrected = freeze_numbers(tmp_path, name="corrected", changes={"p1": {"answer": "2"}})
    result = run(testset=corrected, **options)
    assert result == 0 and len(server.requests) == 14
    passed = {(row["id"], row["k"]) for row in read_stored_rows(out_dir, "grades") if row["passed"]}
    assert passed == {("p1", 1)} | {(f"p{index}", 0) for index in (0, 2, 3, 4, 5, 6)}
    assert result.report["sets"]["h_frontier"]["touched_by"] == 1
    server.model_name = "another"
    assert run(tmp_path / "another", corrected, **options).report["sets"]["h_frontier"]["touched_by"] == 2


@pytest.mark.parametrize("format_version", [1, 2])
def test_ledger_count_survives_a_refreeze(run, testset, out_dir, tmp_path, format_version):
    run(sets=["h_frontier"], final=True)
    if format_version == 1:
        downgrade_to_format_1(out_dir, testset)
    renamed = {"p5": {"set": "h_new", "id": "q5"}, "p6": {"set": "h_other", "prompt": "Say 7"}}
    assert count_holdout_users(freeze_numbers(tmp_path, name="sibling", changes=renamed)) == {"h_new": 1}
    assert count_holdout_users(freeze([str(testset.path)], tmp_path / "far/away")) == {"h_frontier": 1}


def test_samples_that_become_held_out_count_as_a_use(run, out_dir, tmp_path):
    run()
    moved = freeze_numbers(tmp_path / "far", changes={"p0": {"set": "h_frontier"}})
    grade(moved, out_dir, out_dir, workers=1)
    assert count_holdout_users(moved) == {"h_frontier": 1}


def test_changed_prompt_is_rejected_only_if_it_was_sampled(run, out_dir, tmp_path):
    run(shard="0/2")
    changed = freeze_numbers(tmp_path, name="sampled", changes={"p2": {"prompt": "Say 2 please"}})
    for use_directory in (lambda: run(testset=changed), lambda: grade(changed, out_dir, tmp_path / "grades")):
        with pytest.raises(SifError, match=r"1 prompt\(s\) changed, such as \['p2'\]"):
            use_directory()
    assert run(testset=freeze_numbers(tmp_path, name="unsampled", changes={"p1": {"prompt": "Say 1 please"}})) == 4


def test_added_and_removed_problems_keep_the_other_samples(run, tmp_path):
    run(function=evaluate, workers=1)
    for dev_count, expected_count in [(3, 0), (6, 2)]:
        testset = freeze_numbers(tmp_path, dev_count, 0, name=f"set{dev_count}")
        result = run(testset=testset, function=evaluate, workers=1)
        assert result == expected_count and result.report["sets"]["dev"]["problems"] == dev_count


def test_format_1_directory_names_the_step_that_records_its_prompts(run, testset, out_dir, tmp_path):
    run()
    downgrade_to_format_1(out_dir, testset)
    corrected = freeze_numbers(tmp_path / "far", changes={"p1": {"answer": "2"}})
    with pytest.raises(SifError, match="sif grade --testset ORIGINAL"):
        run(testset=corrected)
    grade(testset, out_dir, out_dir, workers=1)
    assert run(testset=corrected) == 0


def test_isolation_is_checked_before_the_model_is_opened(tmp_path, monkeypatch):
    def fail_check(kinds):
        raise SifError(f"no isolation for {list(kinds)}")

    row = {"id": "a", "prompt": "Echo.", "kind": "stdin", "tests": [{"input": "1", "output": "1"}]}
    testset = freeze([str(write_rows(tmp_path / "rows.jsonl", [row]))], tmp_path / "set")
    monkeypatch.setattr("sif_nb.evaluate.sample.check_isolation", fail_check)
    with pytest.raises(SifError, match=r"no isolation for \['stdin'\]"):
        evaluate(testset, tmp_path / "absent_model", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_evaluate_returns_a_count_that_displays_as_a_table(run, testset, out_dir):
    partial = run(function=evaluate, workers=1, shard="0/2")
    assert "No report yet" in repr(partial) and partial._repr_html_() is None
    result = run(function=evaluate, workers=1)
    assert (result, f"{result}", json.dumps(result), pickle.loads(pickle.dumps(result))) == (4, "4", "4", 4)
    assert "50.0" in repr(result) and "<table" in result._repr_html_()
    assert os.fspath(result) == str(out_dir) and report(testset, result) == result.report
    assert result.to_dataframe().equals(result.report.to_dataframe())


def test_signatures_have_every_flag_as_a_documented_keyword():
    sample_parameters, evaluate_parameters = (dict(inspect.signature(f).parameters) for f in (sample, evaluate))
    del evaluate_parameters["workers"]
    assert list(map(str, sample_parameters.values())) == list(map(str, evaluate_parameters.values()))
    assert all(sample_parameters[name].default == value for name, value in SamplingFlags().to_keywords().items())
    headings = [line for line in sample.__doc__.splitlines() if not line.startswith(" ")]
    assert sample_parameters.keys() <= {name for line in headings for name in line.split(", ")}
