"""Run by test_distributed.py under torchrun: each rank checks its gradients against those of one process."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.toys import CPU, make_config, make_examples, make_model

from sif_nb.errors import SifError
from sif_nb.train.distributed import DistributedContext, gather_full_tensor, init_distributed
from sif_nb.train.policy import Policy

directory, ranks = Path(sys.argv[1]), init_distributed("cpu")
assert ranks.world_size == dist.get_world_size() == 2 and dist.get_backend() == "gloo"

for fsdp in (False, True):
    for name, changes in [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma4_text", {}),
        ("gpt_oss", {}),
        ("lfm2", {}),
        ("qwen3_moe", {}),
        ("qwen3", {"lora_rank": 2}),
    ]:
        config = make_config("unused", fsdp=fsdp, kl_coef=0.3, micro_batch_tokens=17, **changes)
        one, two = (
            Policy(make_model(name), config, context, length=20) for context in (DistributedContext(CPU), ranks)
        )
        if fsdp:
            tensors = [*two.scorer.parameters(), *two.reference.parameters(), *two.get_state().values()]
            assert all(len(w.to_local()) <= (len(w) + 1) // 2 for w in tensors if w.ndim)
            with pytest.raises(SifError, match="fsdp=True"):
                two.compute_gradient_norms([1], [[2]])
        elif ranks.rank:  # One rank alone: it must not wait for the other.
            assert two.compute_gradient_norms([1], [[2, 3]]) == one.compute_gradient_norms([1], [[2, 3]])
        for count in (5, 1):  # With one response, the second rank has nothing.
            examples = [replace(e, sampler_logprobs=torch.zeros(len(e.response))) for e in make_examples(count)]
            expected, actual = one.accumulate_gradients(examples), two.accumulate_gradients(examples)
            assert actual == pytest.approx(expected, rel=1e-3, abs=1e-6)
            for key, weight in one.weights.items():
                torch.testing.assert_close(gather_full_tensor(two.weights[key].grad), weight.grad, atol=5e-5, rtol=1e-3)
            for policy in (one, two):
                policy.optimizer.zero_grad()
                with torch.no_grad():
                    for weight in policy.weights.values():
                        weight.mul_(0.95).add_(0.001)

(directory / f"rank{ranks.rank}").touch()
dist.destroy_process_group()
