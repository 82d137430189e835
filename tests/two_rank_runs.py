"""Run by test_distributed.py under torchrun: whole runs on two ranks, resumed and failing ones too."""

import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from support.toys import drop_timings, run_training

from sif_nb.errors import SifError
from sif_nb.model.toy import make_toy_model
from sif_nb.train import loop
from sif_nb.train.distributed import init_distributed
from sif_nb.train.trainer import Trainer

directory, ranks = Path(sys.argv[1]), init_distributed("cpu")
assert ranks.world_size == dist.get_world_size() == 2 and dist.get_backend() == "gloo"
loop.write_page = lambda directory, running=False: directory

for fsdp in (False, True):
    out = directory / f"fsdp_{fsdp}"
    uninterrupted = run_training(out / "three", fsdp=fsdp)  # Three prompts a step do not divide evenly.
    run_training(out / "one", fsdp=fsdp, prompts_per_step=1)
    run_training(out / "lora", fsdp=fsdp, lora_rank=2)
    assert all(row["updated"] for row in run_training(out / "bf16", fsdp=fsdp, precision="bfloat16", steps=2).metrics)
    empty = run_training(out / "empty", make_toy_model(eos_token_id=list(range(257))), fsdp=fsdp)
    assert [row["selected"] for row in empty.metrics] == [0] * 4

    step = Trainer.step
    Trainer.step = lambda self, number, step=step: step(self, number) if number < 3 else 1 / 0
    for name in ("resumed", "interrupted"):
        with pytest.raises(ZeroDivisionError):
            run_training(out / name, fsdp=fsdp, save_every=2)
    Trainer.step = step
    resumed = run_training(out / "resumed", fsdp=fsdp)
    assert drop_timings(resumed.metrics) == drop_timings(uninterrupted.metrics)
    assert len({(r.model / "model.safetensors").read_bytes() for r in (resumed, uninterrupted)}) == 1

    with pytest.raises(SifError, match="finite numbers"):  # One rank's error reaches both.
        run_training(out / "error", fsdp=fsdp, reward=lambda group: [0] * (4 - ranks.rank))

(directory / f"rank{ranks.rank}").touch()
dist.destroy_process_group()
