"""Two real processes on gloo, with replicated and with sharded weights."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.toys import drop_timings, make_flags, run_training, write_model_and_prompts
from support.training import no_dashboard  # noqa: F401
from transformers import AutoModelForCausalLM

from sif_nb.train.run import Run
from sif_nb.utils.files import read_json

pytestmark = pytest.mark.usefixtures("no_dashboard")
SIF = str(Path(sys.executable).with_name("sif"))


@pytest.fixture(autouse=True)
def use_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def make_torchrun_command(port, *arguments):
    return [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port", port, *arguments]


def run_commands(*commands):
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        for process in processes:
            errors = process.communicate(timeout=400)[1]
            assert process.returncode == 0, errors[-6000:]
    finally:
        for process in processes:
            process.terminate()


def assert_same_run(actual, expected, ranks):
    assert [row["ranks"] for row in actual.metrics] == ranks
    for row, expected_row in zip(drop_timings(actual.metrics), drop_timings(expected.metrics), strict=True):
        close = {
            name: pytest.approx(value, rel=1e-3, abs=1e-5 if name == "logprob_gap" else 1e-6)
            if isinstance(value, float)
            else value
            for name, value in expected_row.items()
        }
        assert row | {"ranks": 1} == close
    models = [AutoModelForCausalLM.from_pretrained(r.model).state_dict() for r in (actual, expected)]
    torch.testing.assert_close(*models, atol=1e-4, rtol=0)


def run_on_two_ranks(script, directory, port):
    """Run `script`, and return the names of the files that the ranks write to `directory` after their last check."""
    run_commands(make_torchrun_command(port, "--nproc-per-node=2", Path(__file__).with_name(script), directory))
    return sorted(path.name for path in directory.glob("rank*"))


def test_gradients_on_two_ranks_match_one(tmp_path, port):
    assert run_on_two_ranks("two_rank_gradients.py", tmp_path, port) == ["rank0", "rank1"]


@pytest.mark.slow
def test_training_on_two_ranks_matches_one(tmp_path, port):
    assert run_on_two_ranks("two_rank_runs.py", tmp_path, port) == ["rank0", "rank1"]
    variants = {"three": {}, "one": {"prompts_per_step": 1}, "lora": {"lora_rank": 2}}
    expected = {name: run_training(tmp_path / name, **changes) for name, changes in variants.items()}
    for out in (tmp_path / "fsdp_False", tmp_path / "fsdp_True"):
        for name in variants:
            assert_same_run(Run(out / name), expected[name], [2] * 4)
        assert_same_run(
            run_training(out / "interrupted"), expected["three"], [2, 2, 1, 1]
        )  # Two ranks' checkpoint, read by one.


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["two nodes", "accelerate fsdp", "accelerate ddp"])
def test_train_command_runs_under_each_launcher(tmp_path, port, launcher):
    command = [SIF, "train", *write_model_and_prompts(tmp_path), *make_flags(out=tmp_path / "run", steps=2)]
    if launcher == "two nodes":
        run_commands(
            *(
                make_torchrun_command(port, "--nnodes=2", f"--node-rank={node}", "--no-python", *command)
                for node in (0, 1)
            )
        )
    else:
        mode = ["--use_fsdp", "--fsdp_version=2"] if launcher == "accelerate fsdp" else ["--multi_gpu"]
        address = ["--num_processes=2", "--main_process_ip=127.0.0.1", "--main_process_port", port]
        run_commands([sys.executable, "-m", "accelerate.commands.launch", *mode, *address, "--no_python", *command])
    assert read_json(tmp_path / "run/config.json")["resolved"]["sharded"] == (launcher == "accelerate fsdp")
    assert_same_run(Run(tmp_path / "run"), run_training(tmp_path / "one_rank", steps=2), [2, 2])
