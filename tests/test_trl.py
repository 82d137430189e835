"""The TRL adapter gives the update of our own trainer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.toys import FAMILIES, compute_plain_logits, make_model
from trl import GRPOConfig
from trl_gradient import LENGTHS, check_gradient, run_trl

from sif_nb.certainty import token_self_certainty
from sif_nb.errors import SifError
from sif_nb.integrations.trl import SIFTrainer, compute_response_certainty


@pytest.mark.parametrize("name", FAMILIES)
def test_chunked_certainty_equals_the_plain_forwards(name, monkeypatch):
    monkeypatch.setattr("sif_nb.integrations.trl.CHUNK_TOKENS", 7)
    model, prompt, response = make_model(name).eval(), [9, 8, 7], list(range(40, 62))
    expected = token_self_certainty(compute_plain_logits(model, prompt, response) / 0.7)
    torch.testing.assert_close(compute_response_certainty(model, prompt, response, 0.7), expected, atol=1e-4, rtol=0)


def test_gradient_equals_our_trainers(tmp_path):
    check_gradient(tmp_path)


@pytest.mark.slow
def test_gradient_equals_our_trainers_with_a_group_split_over_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", Path(__file__).with_name("trl_gradient.py"), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]


def test_step_with_nothing_selected_leaves_the_weights_unchanged(tmp_path):
    _, recorder = run_trl(tmp_path, [LENGTHS, [3] * 12, LENGTHS])
    first, second, third = recorder.weights
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    assert not third["lm_head.weight"].equal(second["lm_head.weight"])


@pytest.mark.parametrize(
    "name, value",
    [("loss_type", "bnpo"), ("epsilon_high", 0.28), ("scale_rewards", "batch"), ("mask_truncated_completions", True)]
    + [("entropy_coef", 0.01), ("importance_sampling_level", "sequence"), ("max_completion_length", 512)],
)
def test_incompatible_setting_is_rejected_before_the_model_loads(tmp_path, name, value):
    args = GRPOConfig(tmp_path, use_cpu=True, bf16=False, **{"max_completion_length": 600, name: value})
    with pytest.raises(SifError, match=f"{name} must be .*, got {value!r}"):
        SIFTrainer(str(tmp_path / "absent"), args)
