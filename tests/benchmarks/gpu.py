"""The GPU benchmarks, on random weights in the shape of Qwen3-1.7B. They need no download.

`gpu.py [PART ...]` measures the named parts, by default all, and keeps the other parts of the result file.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from tokenizers import models
from triton.testing import do_bench
from workload import RESULTS_DIRECTORY, get_versions, measure_in_subprocess, read_paper_workload

from sif_nb.model.toy import make_toy_model, make_toy_tokenizer
from sif_nb.utils.files import read_json, write_json

QWEN3 = {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
QWEN3 |= {"tie_word_embeddings": True, "initializer_range": 0.02}
PEER_GROUPS = range(0, 64, 8)
TRL_SETTINGS = {"precision": "bfloat16", "micro_batch": 4, "cudnn": False}
TRL_GENERATION = [
    {"generation": "continuous", "batching": {"max_memory_percent": 0.5, "use_cuda_graph": True}},
    {"generation": "generate"},
]


def write_model(directory):
    """Save the model, with a tokenizer that encodes one token per character and can decode every token."""
    with torch.device("cuda"):
        model = make_toy_model("qwen3", **QWEN3).bfloat16()
    model.save_pretrained(directory)
    tokenizer = make_toy_tokenizer()
    fillers = {f"Ġ{index:x}": index for index in range(len(tokenizer), QWEN3["vocab_size"])}
    tokenizer.backend_tokenizer.model = models.BPE(tokenizer.get_vocab() | fillers, [])
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(directory)
    return model.num_parameters()


def measure_hardware():
    """Return the copy bandwidth, counting bytes read and written, and the rate of a large bf16 matrix product."""
    source, target = torch.randn(2, 2**29, dtype=torch.bfloat16, device="cuda")
    left, right = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    copy_ms, matmul_ms = (
        do_bench(f, return_mode="median") for f in (lambda: target.copy_(source), lambda: left @ right)
    )
    rates = {"bytes_per_second": 2000 * source.nbytes / copy_ms, "flops": 2000 * 8192**3 / matmul_ms}
    return {"hardware": torch.cuda.get_device_name(), **rates}


def compute_floors(workload, parameter_count, hardware):
    """Return the seconds that `hardware` needs to read memory for sampling, and to do the update's arithmetic."""
    layer_count, head_size, prompt_length = QWEN3["num_hidden_layers"], QWEN3["head_dim"], len(workload.prompts[0])
    cache_bytes_per_token = 2 * 2 * layer_count * QWEN3["num_key_value_heads"] * head_size
    cache_reads = sum(length * (prompt_length + length / 2) for length in workload.lengths)
    read_bytes = max(workload.lengths) * 2 * parameter_count + cache_reads * cache_bytes_per_token
    # Reference, forward and backward passes: 1 + 1 + 2 in the linear layers, 1 + 1 + 2.5 in attention.
    pair_flops = 4.5 * layer_count * 4 * QWEN3["num_attention_heads"] * head_size
    [selected] = workload.selections.values()
    lengths = [length for length, is_selected in zip(workload.lengths, selected, strict=True) if is_selected]
    flops = sum(8 * parameter_count * length + pair_flops * length**2 / 2 for length in lengths)
    return {"sample": read_bytes / hardware["bytes_per_second"], "update": flops / hardware["flops"]}


def list_parts(model_directory):
    """Return a function for each part. A step on short responses comes first, to compile and capture the kernels."""
    early, late = (read_paper_workload(name, model_directory) for name in ("early", "late"))
    warm_up, few_groups = late.shorten(16), read_paper_workload("late", model_directory, PEER_GROUPS)

    def measure_steps(*workloads, **settings):
        return measure_in_subprocess("gpu_step.py", [warm_up, *workloads], **settings)

    def measure_startup():
        measure_steps()  # Fills the caches of bytecode and kernels.
        return measure_steps()

    def measure_trl(**settings):
        return measure_in_subprocess(
            "trl_step.py", [few_groups.shorten(64), few_groups], 600, **TRL_SETTINGS | settings
        )

    return {
        "steps": lambda: measure_steps(late, early, profile_shapes=[(16, 2048), (128, 1024), (512, 512)]),
        "startup": measure_startup,
        "evaluation": lambda: [
            measure_in_subprocess("gpu_eval.py", [late], max_tokens=limit, top_p=0.95) for limit in (16384, 3072)
        ],
        "trl": lambda: {
            "ours": measure_steps(few_groups),
            "sampling": [measure_trl(sample_only=True, **settings) for settings in TRL_GENERATION],
            "passes": measure_trl(generation="none"),
        },
        "full_40_gb": lambda: measure_steps(early, memory_gb=40),
        "lora_24_gb": lambda: measure_steps(early, memory_gb=24, lora_rank=32),
    }


def main(directory):
    parts = list_parts(directory)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--out", type=Path, default=RESULTS_DIRECTORY / "gpu.json")
    arguments = parser.parse_args()
    parameter_count, hardware = write_model(directory), measure_hardware()
    torch.cuda.empty_cache()
    floors = {
        n: compute_floors(read_paper_workload(n, directory), parameter_count, hardware) for n in ("early", "late")
    }
    results = read_json(arguments.out) if arguments.out.exists() else {}
    for name in arguments.parts or parts:
        results[name] = hardware | {"versions": get_versions(), "floors": floors, "result": parts[name]()}
        write_json(arguments.out, results)


if __name__ == "__main__":
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # With 1, TRL downloads kernels from the Hub.
    with tempfile.TemporaryDirectory() as model_directory:
        # pip byte-compiles what it installs, but some container images have no bytecode and forbid writing it.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{model_directory}/bytecode")
        main(model_directory)
