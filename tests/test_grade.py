"""`sif grade` stores one current grade for each sample, and replaces outdated ones without losing any."""

import json
import signal
import subprocess
import sys
from collections import Counter

import pytest
from support.common import wait_until, write_rows
from support.grading_data import build_grade_arguments, fence_code, measure_peak_memory

from sif_nb.errors import SifError
from sif_nb.evaluate import grade_log
from sif_nb.evaluate.freeze import freeze
from sif_nb.evaluate.grade import grade, open_grading_queue
from sif_nb.evaluate.grader import GRADER_VERSION
from sif_nb.evaluate.grader.pool import hash_text
from sif_nb.evaluate.grader.sandbox import GraderError
from sif_nb.evaluate.manifest import RunManifest, read_manifest, update_manifest
from sif_nb.evaluate.results import read_grades

DOUBLING_PROBLEM = {"kind": "stdin", "tests": [{"input": "3", "output": "6"}]}
SIF = [sys.executable, "-c", "from sif_nb.cli.main import main; main()"]


def freeze_problems(directory, name="set", **changes):
    problems = [
        {"id": f"p{i}", "prompt": f"Double n ({i}).", **DOUBLING_PROBLEM, **changes.get(f"p{i}", {})} for i in range(10)
    ]
    return freeze([str(write_rows(directory / f"{name}.jsonl", problems))], directory / name)


def make_samples(n):
    """Return `n` samples of each problem, with distinct programs. Those with an even k are correct."""
    return [
        {"id": f"p{i}", "k": k, "text": fence_code(f"print({6 + k % 2})  # {k}")} for i in range(10) for k in range(n)
    ]


def read_results(directory):
    return sorted((row["id"], row["k"], row["passed"]) for _, row in read_grades(directory / "out"))


def make_expected_results(n):
    return sorted((row["id"], row["k"], row["k"] % 2 == 0) for row in make_samples(n))


def count_grade_lines(directory):
    return sum(path.read_bytes().count(b"\n") for path in directory.glob("out/grades_*.jsonl"))


def test_kills_leave_each_grade_exactly_once(tmp_path):
    freeze_problems(tmp_path)
    write_rows(tmp_path / "samples_0.jsonl", make_samples(30))
    for count, signal_number in ((1, signal.SIGKILL), (30, signal.SIGINT), (60, signal.SIGTERM)):
        with subprocess.Popen(SIF + build_grade_arguments(tmp_path, "--workers", "1")) as process:
            wait_until(lambda count=count: count_grade_lines(tmp_path) >= count)
            process.send_signal(signal_number)
        with (tmp_path / "out/grades_0.jsonl").open("a") as log:
            log.write('{"id": "p9", "k": 29, "pas')
    assert count_grade_lines(tmp_path) < 300
    subprocess.run(SIF + build_grade_arguments(tmp_path, "--workers", "1"), check=True)
    assert read_results(tmp_path) == make_expected_results(30)


def test_concurrent_processes_grade_each_sample_exactly_once(tmp_path):
    freeze_problems(tmp_path)
    forward = write_rows(tmp_path / "samples_0.jsonl", make_samples(20))
    backward = write_rows(tmp_path / "samples_1.jsonl", make_samples(20)[::-1])
    common = ["grade", "--testset", tmp_path / "set", "--out-dir", tmp_path / "out", "--workers", "1", "--samples"]
    processes = [subprocess.Popen([*SIF, *common, file]) for file in (forward, forward, backward)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert read_results(tmp_path) == make_expected_results(20)


def test_grader_error_leaves_only_its_samples_ungraded(tmp_path):
    checker = {"convention": "testlib", "source": "import sys; sys.exit(3 * (int(open(sys.argv[2]).read()) - 6))"}
    testset = freeze_problems(tmp_path, p3={"checker": checker})
    file = write_rows(tmp_path / "samples_0.jsonl", make_samples(2))
    for _ in range(2):
        with pytest.raises(GraderError, match=r"'p3', k 1: Its testlib checker failed \(exit code 3"):
            grade(testset, file, tmp_path / "out", 1)
        assert read_results(tmp_path) == [row for row in make_expected_results(2) if row[:2] != ("p3", 1)]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"id": "other", "k": 0, "text": ""}, "line 11: 'other' is not a problem of"),
        ({"id": "p0", "k": 0, "text": "another"}, "line 11: 'p0', k 0 came earlier with another text"),
        ({"id": "p0", "k": 1}, "line 11"),
    ],
)
def test_invalid_sample_is_rejected_before_anything_is_written(tmp_path, row, message):
    file = write_rows(tmp_path / "samples_0.jsonl", [*make_samples(1), row])
    with pytest.raises(SifError, match=message):
        grade(freeze_problems(tmp_path), file, tmp_path / "out", 1)
    assert not (tmp_path / "out").exists()


def test_grades_are_not_inherited_by_other_samples_or_another_set(tmp_path):
    testset, file = freeze_problems(tmp_path), write_rows(tmp_path / "samples_0.jsonl", make_samples(1) * 2)
    assert grade(testset, file, tmp_path / "out", 1) == {"correct": 10, "already graded": 10}
    with pytest.raises(SifError, match="a grade of another test set"):
        grade(freeze_problems(tmp_path, "other", p0={"prompt": "Triple n."}), file, tmp_path / "out", 1)
    other = [{"id": "p0", "k": 1, "text": "new"}, {"id": "p9", "k": 0, "text": "another model"}]
    with pytest.raises(SifError, match="another text for 'p9', k 0"):
        grade(testset, write_rows(file, other), tmp_path / "out", 1)
    assert read_results(tmp_path) == make_expected_results(1)


def test_grades_carry_the_manifest_and_the_sample_fields(tmp_path):
    testset = freeze_problems(tmp_path)
    manifest = update_manifest(
        tmp_path / "run", RunManifest("m", "f00d", testset.sha256, {}, {"dev": 1}, [1234]), testset
    )
    write_rows(
        tmp_path / "run/samples_a.jsonl",
        [{"id": "p0", "k": 0, "text": None, "finish_reason": "length", "completion_tokens": 8}],
    )
    grade(testset, tmp_path / "run", tmp_path / "out", 1)
    row = json.loads((tmp_path / "out/grades_a.jsonl").read_text())
    assert (row["passed"], row["verdict"], row["finish_reason"]) == (False, "no_answer", "length")
    assert (row["completion_tokens"], row["grader_version"]) == (8, GRADER_VERSION)
    assert read_manifest(tmp_path / "out") == manifest


def test_queue_writes_grades_in_the_background(tmp_path):
    with open_grading_queue(freeze_problems(tmp_path), tmp_path / "out", 1) as queue:
        queue.add(make_samples(1)[0], "live")
        wait_until(lambda: count_grade_lines(tmp_path))
    assert queue.counts == Counter(correct=1)


def test_grading_imports_no_torch(tmp_path):
    freeze_problems(tmp_path, p0={"kind": "math", "answer": "1/2", "tests": None})
    write_rows(tmp_path / "samples_0.jsonl", make_samples(1))
    code = "import sys; from sif_nb.cli.main import main; main(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, *build_grade_arguments(tmp_path)]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("problems", [66, 657])
def test_memory_stays_flat_at_ten_times_the_samples(tmp_path, problems):
    small, large = (measure_peak_memory(tmp_path / str(n), problems, n, program_interval=200) for n in (16, 160))
    assert large < small + 8


def test_last_grade_without_a_newline_is_kept(tmp_path):
    testset = freeze_problems(tmp_path)
    grade(testset, write_rows(tmp_path / "samples_0.jsonl", make_samples(1)), tmp_path / "out", 1)
    path = tmp_path / "out/grades_0.jsonl"
    path.write_text(path.read_text().rstrip())
    counts = grade(testset, write_rows(tmp_path / "samples_0.jsonl", make_samples(2)), tmp_path / "out", 1)
    assert counts == {"already graded": 10, "wrong": 10}
    assert read_results(tmp_path) == make_expected_results(2)


def test_answer_is_stored_and_truncation_is_considered(tmp_path):
    testset = freeze_problems(tmp_path, p0={"kind": "math", "answer": "23", "tests": None})
    texts = [("So it is \\boxed{24}.", "stop"), ("Next we try 23", "length"), ("Next we try 23", {"type": "length"})]
    rows = [{"id": "p0", "k": k, "text": text, "finish_reason": reason} for k, (text, reason) in enumerate(texts)]
    grade(testset, write_rows(tmp_path / "samples_0.jsonl", rows), tmp_path / "out", 1)
    grades = [(row["verdict"], row["answer"]) for _, row in read_grades(tmp_path / "out")]
    assert grades == [("wrong", "24"), ("no_answer", None), ("no_answer", None)]


def test_external_samples_end_at_the_stop_strings(tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [{"id": "p", "prompt": "1 + 1?", "kind": "math", "answer": "2"}])
    sample = {"id": "p", "k": 0, "text": "So 2. NEXT \\boxed{3}", "finish_reason": "length"}
    path = write_rows(tmp_path / "samples_0.jsonl", [sample])
    assert grade(freeze([str(source)], tmp_path / "plain"), path, tmp_path / "out", 1) == {"wrong": 1}
    assert grade(freeze([str(source)], tmp_path / "set", stop=["NEXT"]), path, tmp_path / "out", 1) == {"correct": 1}


def write_version_1_directory(directory, testset, n):
    """Write two shards of samples to `directory`/out, with grades by the first grader, all of them failures."""
    grades = []
    for shard in (0, 1):
        samples = [row for row in make_samples(n) if int(row["id"][1]) % 2 == shard]
        marks = {"passed": False, "testset": testset.sha256[:12], "format_version": 1}
        rows = [{"id": row["id"], "k": row["k"], "digest": hash_text(row["text"]), **marks} for row in samples]
        write_rows(directory / f"out/samples_{shard}.jsonl", samples)
        write_rows(directory / f"out/grades_{shard}.jsonl", rows)
        grades += rows
    return grades


def read_backups(directory):
    paths = sorted(directory.glob("out/superseded/*.bak"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def list_versions(directory):
    return {row.get("grader_version", 1) for _, row in read_grades(directory / "out")}


def test_regrading_one_shard_replaces_all_old_grades(tmp_path):
    testset = freeze_problems(tmp_path)
    old_grades = write_version_1_directory(tmp_path, testset, 2)
    assert grade(testset, tmp_path / "out/samples_0.jsonl", tmp_path / "out", 1) == {"correct": 10, "wrong": 10}
    assert read_results(tmp_path) == make_expected_results(2)
    assert list_versions(tmp_path) == {GRADER_VERSION}
    assert grade(testset, tmp_path / "out", tmp_path / "out", 1) == {"already graded": 20}
    assert read_backups(tmp_path) == old_grades
    assert len(list(read_grades(str(tmp_path / "out/*")))) == 20


def test_regrading_survives_a_kill_and_concurrent_shards(tmp_path):
    old_grades = write_version_1_directory(tmp_path, freeze_problems(tmp_path), 100)
    command = [*SIF, "grade", "--testset", tmp_path / "set", "--out-dir", tmp_path / "out", "--workers", "1"]
    with subprocess.Popen([*command, "--samples", tmp_path / "out"]) as process:
        wait_until(lambda: b"grader_version" in (tmp_path / "out/grades_0.jsonl").read_bytes())
        process.kill()
    assert list_versions(tmp_path) == {GRADER_VERSION}
    processes = [subprocess.Popen([*command, "--samples", path]) for path in tmp_path.glob("out/samples_*")]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_results(tmp_path) == make_expected_results(100)
    assert read_backups(tmp_path) == old_grades


def test_regrading_resumes_after_a_crash_between_two_writes(tmp_path, monkeypatch):
    testset = freeze_problems(tmp_path)
    old_grades = write_version_1_directory(tmp_path, testset, 2)
    write_file, paths = grade_log._write_rows, []

    def write_until_disk_is_full(path, rows):
        paths.append(path)
        if len(paths) in (2, 6):  # after the backup of the first file, and later of the second
            raise OSError("No space left on device")
        write_file(path, rows)

    monkeypatch.setattr(grade_log, "_write_rows", write_until_disk_is_full)
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            grade(testset, tmp_path / "out", tmp_path / "out", 1)
        assert list_versions(tmp_path) == {1}
    grade(testset, tmp_path / "out", tmp_path / "out", 1)
    assert read_results(tmp_path) == make_expected_results(2)
    assert read_backups(tmp_path) == old_grades


def test_corrected_problem_is_graded_again_and_others_are_kept(tmp_path):
    mistaken = freeze_problems(tmp_path, "mistaken", p3={"tests": [{"input": "3", "output": "7"}]}, p4={"set": "other"})
    path = write_rows(tmp_path / "samples_0.jsonl", make_samples(2))
    grade(mistaken, path, tmp_path / "out", 1)
    testset = freeze_problems(tmp_path)
    assert grade(testset, path, tmp_path / "out", 1) == {"already graded": 18, "correct": 1, "wrong": 1}
    assert read_results(tmp_path) == make_expected_results(2)
    assert {row["testset"] for _, row in read_grades(tmp_path / "out")} == {testset.sha256[:12]}
    assert [(row["id"], row["passed"]) for row in read_backups(tmp_path)] == [("p3", False), ("p3", True)]


def test_samples_of_a_removed_problem_are_skipped(tmp_path):
    testset = freeze_problems(tmp_path)
    update_manifest(tmp_path / "out", RunManifest("m", "f00d", testset.sha256, {}, {"dev": 1}, [1234]), testset)
    grade(testset, write_rows(tmp_path / "out/samples_0.jsonl", make_samples(1)), tmp_path / "out", 1)
    smaller = freeze([str(write_rows(tmp_path / "rows.jsonl", list(testset)[:9]))], tmp_path / "smaller")
    assert grade(smaller, tmp_path / "out", tmp_path / "out", 1) == {"already graded": 9}
    assert read_results(tmp_path) == make_expected_results(1)[:9]
    assert read_manifest(tmp_path / "out").testset_sha256 == smaller.sha256


def test_old_grades_of_other_samples_are_not_superseded(tmp_path):
    testset = freeze_problems(tmp_path)
    write_version_1_directory(tmp_path, testset, 1)
    path = write_rows(tmp_path / "samples_0.jsonl", [{"id": "p9", "k": 0, "text": "another model"}])
    with pytest.raises(SifError, match="another text for 'p9', k 0"):
        grade(testset, path, tmp_path / "out", 1)
    assert list_versions(tmp_path) == {1} and not read_backups(tmp_path)


@pytest.mark.parametrize("field", ["grader_version", "format_version"])
def test_grades_from_a_newer_release_are_not_replaced(tmp_path, field):
    write_rows(tmp_path / "out/grades_0.jsonl", [{"id": "p0", "k": 0, "passed": True, field: 99}])
    with pytest.raises(SifError, match="newer sif_nb"):
        grade(freeze_problems(tmp_path), write_rows(tmp_path / "s.jsonl", make_samples(1)), tmp_path / "out", 1)


def test_concurrent_process_with_another_test_set_is_detected(tmp_path):
    first, second = freeze_problems(tmp_path), freeze_problems(tmp_path, "second", p9={"time_limit": 1})
    samples = make_samples(1)
    with (
        pytest.raises(SifError, match="Another process is grading"),
        open_grading_queue(first, tmp_path / "out") as queue,
    ):
        queue.add(samples[0], "0").result()
        grade(second, write_rows(tmp_path / "samples_1.jsonl", samples[1:2]), tmp_path / "out", 1)
        queue.add(samples[2], "0")
    assert {row["testset"] for _, row in read_grades(tmp_path / "out")} == {second.sha256[:12]}
