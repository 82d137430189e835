"""A SIF step beside TRL's on the CPU. Processors with and without bf16 instructions have a result file each.

TRL's generation and its passes do not affect each other, so each is tuned and timed alone, and a step is their sum.
TRL runs with the best settings of the tuning that the result file holds, unless --tune repeats that tuning.
"""

import argparse
import math
from pathlib import Path

import torch
from workload import RESULTS_DIRECTORY, describe_cpu, get_versions, make_spread_workload, measure_in_subprocess

from sif_nb.model.devices import select_compute_dtype
from sif_nb.utils.files import read_json, write_json


def get_seconds(trial):
    if "failed" in trial:
        return math.inf
    return sum(trial["steps"]["0.5"].values()) if "steps" in trial else trial["sample"]


def get_best_settings(trials):
    return min(trials, key=get_seconds)["settings"]


def run_trials(workload, initial_settings, changes):
    """Time `initial_settings`, then each of `changes` on top of the best so far. A clearly slower trial is stopped."""
    trials = [measure_in_subprocess("trl_step.py", [workload], **initial_settings)]
    for change in changes:
        timeout = 30 + min(1.1 * min(map(get_seconds, trials)), 3600)
        trials.append(measure_in_subprocess("trl_step.py", [workload], timeout, **get_best_settings(trials) | change))
    return trials


def make_continuous_settings(rollout_count):
    """Return TRL's settings for continuous batching, with a cache that holds `rollout_count` whole responses."""
    batching = {"num_blocks": 5 * rollout_count, "max_batch_tokens": 256}
    return {"generation": "continuous", "attention": "sdpa", "batching": batching}


def tune_trl():
    """Return the trials of TRL's passes and of its generation, on 8 rollouts."""
    workload = make_spread_workload(8, [0.5])
    changes = [{"precision": "autocast"}, {"precision": "bfloat16"}, {"attention": "eager"}, {"checkpointing": True}]
    passes = run_trials(workload, {"generation": "none"}, [*changes, {"micro_batch": 2}, {"micro_batch": 4}])
    settings = get_best_settings(passes) | {"generation": "generate", "attention": "sdpa", "sample_only": True}
    changes = [{"attention": "eager"}, make_continuous_settings(8), {"generation": "static"}]
    sampling = run_trials(workload, settings, changes)
    return {"hardware": describe_cpu(), "versions": get_versions(), "passes": passes, "sampling": sampling}


def measure_batch(rollout_count, tuning):
    """Time both sides. TRL's fastest generation method depends on `rollout_count`, so it tries each one again."""
    workload = make_spread_workload(rollout_count)
    padded_trials = [trial for trial in tuning["sampling"] if trial["settings"]["generation"] != "continuous"]
    sampling_settings = get_best_settings(padded_trials) | {"generation": "generate"}
    sampling_changes = [{"generation": "static"}, make_continuous_settings(rollout_count)]
    return {
        "rollouts": rollout_count,
        "tokens": sum(workload.lengths),
        "ours": measure_in_subprocess("our_step.py", [workload]),
        "trl_sampling": run_trials(workload, sampling_settings, sampling_changes),
        "trl_passes": measure_in_subprocess("trl_step.py", [workload], **get_best_settings(tuning["passes"])),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, nargs="+", default=[64], help="batch sizes, each a multiple of 8")
    parser.add_argument("--tune", action="store_true", help="tune TRL first, which takes about 15 minutes")
    parser.add_argument("--out", type=Path, help="the result file, in place of the stored one")
    arguments = parser.parse_args()
    has_bf16 = select_compute_dtype(torch.device("cpu")) == torch.bfloat16
    stored_path = RESULTS_DIRECTORY / ("training.json" if has_bf16 else "training_avx2.json")
    tuning = tune_trl() if arguments.tune else read_json(stored_path)["tuning"]
    batches = [measure_batch(count, tuning) for count in arguments.rollouts]
    results = {"hardware": describe_cpu(), "versions": get_versions(), "tuning": tuning, "batches": batches}
    write_json(arguments.out or stored_path, results)


if __name__ == "__main__":
    main()
