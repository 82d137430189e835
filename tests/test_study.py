"""`sif study` on a toy model: one command to a table, resumed, split into jobs, and under torchrun."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.common import wait_until, write_rows
from support.training import no_dashboard, skip_dashboard  # noqa: F401

from sif_nb.cli.main import main
from sif_nb.errors import SifError
from sif_nb.experiment.study import open_worker_pool, run_study
from sif_nb.experiment.study_config import list_jobs, read_study
from sif_nb.model.toy import make_toy_model, make_toy_tokenizer
from sif_nb.train.run import Run
from sif_nb.utils.files import read_json

pytestmark = pytest.mark.usefixtures("no_dashboard")
SIF = str(Path(sys.executable).with_name("sif"))
STUDY = """
model = "toy"
prompts = "prompts.txt"
seeds = [0, 1]

[methods]
"Random & control" = { reward = "random" }
SIF = { reward = "sif" }

[training]
steps = 2
prompts_per_step = 2
max_tokens = 16
num_windows = 2
window = 4
stride = 2
peer_fraction = 0.3
learning_rate = 1e-2
precision = "float32"
system = "Be brief."

[testset]
sources = ["sums=sums.jsonl", "choices=choices.jsonl"]
n = 4
max_tokens = 24
"""


def write_inputs(directory):
    make_toy_model().save_pretrained(directory / "toy")
    make_toy_tokenizer().save_pretrained(directory / "toy")
    sums = [{"id": f"sum{i}", "question": f"What is the sum of {i} and 1?", "answer": str(i + 1)} for i in range(3)]
    write_rows(directory / "sums.jsonl", sums)
    write_rows(directory / "choices.jsonl", [{"question": "Which is red?", "options": ["Sky", "Ruby"], "answer": "B"}])
    (directory / "prompts.txt").write_text(f"Why is the sky blue?\nWhat is a prime?\n{sums[0]['question']}\n")
    (directory / "study.toml").write_text(STUDY)


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_inputs(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        skip_dashboard(patch)
        main(["study", "study.toml", "--out", "out"])
    return directory / "out"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


def read_outputs(out):
    """Every trained weight and every sample of the study in `out`."""
    weights = {path.parts[-3]: path.read_bytes() for path in out.glob("runs/*/model/model.safetensors")}
    files = out.glob("evaluations/*/samples_*.jsonl")
    return weights, sorted((path.parent.name, line) for path in files for line in path.read_text().splitlines())


def test_study_writes_the_table_comparison_and_curves(finished_study):
    header, *rows = csv.reader((finished_study / "table.csv").read_text().splitlines())
    assert [row[0] for row in rows] == ["base", "Random & control", "SIF"]
    assert [name for name in header if name in ("sums", "choices")] == ["sums", "choices"]
    assert r"Random \& control" in (finished_study / "table.tex").read_text()
    assert (finished_study / "curves.pdf").read_bytes().startswith(b"%PDF")
    comparison = read_json(finished_study / "comparison.json")
    assert list(comparison["sets"]["sums"]["columns"]) == ["arm", "control", "base"]
    assert "sif-seed1" in str(comparison["columns"]["arm"])


def test_study_excludes_test_questions_and_shares_the_system_message(finished_study):
    assert read_json(finished_study / "runs/sif-seed0/config.json", 99)["resolved"]["removed_prompts"] == 1
    manifests = [read_json(path, 99) for path in finished_study.glob("evaluations/*/run.json")]
    assert [manifest["protocol"]["system"] for manifest in manifests] == ["Be brief."] * 5


@pytest.mark.slow
def test_study_resumes_after_a_kill(finished_study):
    process = subprocess.Popen([SIF, "study", "study.toml", "--out", "out"], stderr=subprocess.PIPE)
    wait_until(lambda: Path("out/runs/sif-seed0/config.json").exists(), process)
    process.kill()
    process.communicate()
    assert not Path("out/table.csv").exists()
    run_study("study.toml", "out")
    assert read_outputs(Path("out")) == read_outputs(finished_study)


@pytest.mark.slow
def test_last_separate_job_writes_the_table(finished_study):
    for job in (4, "sif-seed0", "0", 1):
        assert run_study("study.toml", "out", job=job) is None
    assert not Path("out/table.csv").exists()
    assert run_study("study.toml", "out", job=3) is not None
    assert read_outputs(Path("out")) == read_outputs(finished_study)
    with pytest.raises(SifError, match="index from 0 to 4, got 5"):
        run_study("study.toml", "out", job=5)


@pytest.mark.slow
def test_job_runs_under_torchrun(finished_study, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "--no-python", SIF, "study", "study.toml", "--out", "out", "--job", "2"]
    subprocess.run(command, check=True)
    assert [row["ranks"] for row in Run(Path("out/runs/sif-seed0")).metrics] == [2, 2]
    assert len(list(Path("out/evaluations/sif-seed0").glob("samples_*of2_*.jsonl"))) == 2
    assert len(run_study("study.toml", "out").to_dataframe()) == 3


def test_failed_job_does_not_hold_back_the_others(finished_study):
    shutil.copytree(finished_study, "out")
    Path("study.toml").write_text(STUDY.replace('"sif" }', '"sif", steps = 3 }\nIntuitor = { reward = "intuitor" }'))
    with pytest.raises(SifError, match="failed: sif-seed0, sif-seed1.*steps was 2"):
        run_study("study.toml", "out")
    assert Path("out/finished/intuitor-seed1").exists()


def test_changed_source_is_rejected(finished_study):
    shutil.copytree(finished_study, "out")
    Path("sums.jsonl").write_text(Path("sums.jsonl").read_text().replace('"answer": "1"', '"answer": "7"'))
    with pytest.raises(SifError, match="problems"):
        run_study("study.toml", "out")


@pytest.mark.slow
def test_method_that_never_updates_is_tabulated_but_not_compared(finished_study, capsys):
    shutil.copytree(finished_study, "out")
    idle = 'Idle = { reward = "sif", steps = 1, max_tokens = 550, window = 548, group_size = 2, prompts_per_step = 1 }'
    study = STUDY.replace("[training]", f"{idle}\n[training]").replace("seeds", "base_temperatures = [0.1, 0.6]\nseeds")
    Path("study.toml").write_text(study)
    assert len(run_study("study.toml", "out").to_dataframe()) == 6
    assert "no step updated them: idle-seed0, idle-seed1" in capsys.readouterr().err
    columns = read_json(Path("out/comparison.json"))["sets"]["sums"]["columns"]
    assert list(columns) == ["arm", "control", "base", "base T=0.1"]


def test_dry_run_counts_tokens_and_writes_nothing(capsys):
    before = sorted(Path().rglob("*"))
    main(["study", "study.toml", "--out", "out", "--dry-run"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["2", "sif-seed0", str(2 * 2 * 8 * 16), str(4 * 4 * 24)] in rows
    assert sorted(Path().rglob("*")) == before


def test_output_escapes_characters_that_the_locale_lacks():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output([SIF, "study", "study.toml", "--dry-run"], env=environment)
    assert rb"4 problems \xd7 4 samples" in output


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("seeds =", "seed =", "no key 'seed'. Use seeds"),
        ("[0, 1]", "[0, 0]", "must be distinct"),
        ("[0, 1]", '"0"', "seeds must be a valid list"),
        ("SIF =", "base =", "must be distinct"),
        ("steps =", "step =", "steps"),
        ('"sif" }', '"sif", prompts = "other.txt" }', "SIF cannot set prompts"),
        ('{ reward = "sif" }', "{}", "SIF lacks a reward"),
        ('"sif" }', '"sif", thinking = false }', "SIF sets its own thinking"),
        ('"sif" }', '"sift" }', "sift"),
        ("max_tokens = 16", "max_tokens = 4", "max_tokens"),
        ("n = 4", "samples = 4", r"\[testset\] has no key 'samples'"),
        ("n = 4", "n = 4\n[evaluation]\nsets = ['absent']", "no set 'absent'"),
        ('model = "toy"', "", "needs a model"),
        ("[training]", "[training", "line 10"),
    ],
)
def test_invalid_study_is_rejected_before_any_job(old, new, message):
    Path("study.toml").write_text(STUDY.replace(old, new))
    with pytest.raises(SifError, match=message):
        run_study("study.toml", "out")
    assert not Path("out/evaluations").exists()


def test_paper_study_has_the_papers_settings():
    study = read_study("paper")
    configs = [job.config for job in list_jobs(study)[1:]]
    assert [config.reward for config in configs] == ["sif", "intuitor", "majority", "correct", "random"]
    assert {(config.steps, config.seed, config.validate_on) for config in configs} == {(115, 123, None)}
    assert (study.testset["n"], study.testset["temperature"], study.testset["max_tokens"]) == (8, 0.6, 3072)


def test_killed_worker_raises_a_message():
    with pytest.raises(SifError, match="Run this again"), open_worker_pool(1) as pool:
        pool.submit(os._exit, 9).result()
