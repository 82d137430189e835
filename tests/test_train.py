"""`train()` and `sif train`, as a user runs them."""

# ruff: noqa: F811  Imported fixtures are also parameters.

import json
import os
import subprocess
import sys

import pytest
import torch
from support.toys import (
    EASY_WINS,
    PROMPTS,
    compute_plain_logprobs,
    drop_timings,
    make_config,
    make_flags,
    run_training,
    write_model_and_prompts,
)
from support.training import no_dashboard, sampled_prompts  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer

from sif_nb.cli.main import main
from sif_nb.errors import SifError
from sif_nb.evaluate.freeze import freeze
from sif_nb.model.chat import ChatSettings, read_chat_settings
from sif_nb.model.toy import make_toy_model, make_toy_tokenizer
from sif_nb.train import loop, trainer
from sif_nb.train.config import TrainConfig, compute_learning_rate
from sif_nb.train.recipes import read_recipe
from sif_nb.train.rewards import REWARDS
from sif_nb.train.run import Run
from sif_nb.utils.files import read_json


def load_trained(directory):
    return AutoModelForCausalLM.from_pretrained(directory)


def test_train_command_trains_and_records(tmp_path, capsys):
    (tmp_path / "recipe.toml").write_text("steps = 9\nseed = 5\n", encoding="utf-8-sig")
    out, recipe = tmp_path / "run", str(tmp_path / "recipe.toml")
    command = [
        "train",
        *write_model_and_prompts(tmp_path),
        "--config",
        recipe,
        *make_flags(out=out, steps=2, report_to="tensorboard"),
    ]
    main(command)
    assert "eligible" in capsys.readouterr().err
    description, rows = read_json(out / "config.json"), Run(out).metrics
    assert (description["config"]["steps"], description["config"]["seed"]) == (2, 5) and "torch" in description[
        "versions"
    ]
    assert [(row["step"], row["ranks"], row["responses"]) for row in rows] == [(1, 1, 12), (2, 1, 12)]
    assert not load_trained(out / "model").lm_head.weight.equal(make_toy_model().lm_head.weight)
    assert AutoTokenizer.from_pretrained(out / "model").encode("Hi") == make_toy_tokenizer().encode("Hi")
    assert {"decoder", "packed", "head", "compiled"} <= description["resolved"].keys()
    assert all(row["logprob_gap"] < 1e-4 for row in rows if row["updated"])
    assert "refresh" not in (out / "index.html").read_text()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("selected")
    assert [(event.step, event.value) for event in events] == [(row["step"], row["selected"]) for row in rows]

    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    main(command)
    with pytest.raises(SystemExit, match="seed was 5, not 6"):
        main([*command, "--seed", "6"])
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_default_step_raises_the_winner_against_its_peers(tmp_path, monkeypatch, no_dashboard):
    selected, select = [], trainer.select_examples
    monkeypatch.setattr(trainer, "select_examples", lambda *batch: selected.extend(select(*batch)) or selected)
    model = make_toy_model(eos_token_id=None)
    tokenizer = make_toy_tokenizer()
    tokenizer.eos_token = None
    config = TrainConfig(out=tmp_path, steps=1, prompts_per_step=1, max_tokens=550, peer_fraction=0.5, device="cpu")
    trained = load_trained(loop.train(model, ["Why?"], config, tokenizer).model)
    gains = {True: [], False: []}
    for example in selected:
        gain = compute_plain_logprobs(trained, example.prompt, example.response) - compute_plain_logprobs(
            model, example.prompt, example.response
        )
        gains[example.advantage > 0].append(gain.mean())
    assert len(selected) == 8 and min(gains[True]) > max(gains[False])


def test_lora_is_saved_merged_and_as_an_adapter(tmp_path, no_dashboard):
    from peft import PeftModel

    merged = load_trained(run_training(tmp_path, lora_rank=2).model)
    adapted = PeftModel.from_pretrained(make_toy_model(), tmp_path / "adapter")
    scores = [compute_plain_logprobs(model, [1, 2], [3, 4, 5]) for model in (merged, adapted, make_toy_model())]
    torch.testing.assert_close(scores[0], scores[1], atol=1e-4, rtol=0)
    assert (scores[0] - scores[2]).abs().max() > 1e-2
    with pytest.raises(SifError, match="give the merged model"):
        run_training(tmp_path / "again", adapted)


def test_untrainable_model_is_rejected(tmp_path):
    longrope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    for model, message in [
        (make_toy_model().base_model, "with its head"),
        (make_toy_model(vocab_size=50), "tokens that the model lacks"),
        (make_toy_model("phi3", rope_parameters=longrope, original_max_position_embeddings=16), "context is 16 tokens"),
    ]:
        with pytest.raises(SifError, match=message):
            run_training(tmp_path, model)


def test_generation_config_neither_narrows_the_run_nor_stops_the_save(tmp_path, no_dashboard):
    model = make_toy_model()
    model.generation_config.top_k = 1
    narrow = run_training(tmp_path / "narrow", model, steps=1)
    assert drop_timings(narrow.metrics) == drop_timings(run_training(tmp_path / "plain", steps=1).metrics)
    assert load_trained(narrow.model).generation_config.top_k == 1


def test_dropout_adds_no_noise(tmp_path, no_dashboard):
    models = {str(p): make_toy_model(attention_dropout=p).train() for p in (0.0, 0.5)}
    runs = [run_training(tmp_path / name, model, steps=2, **EASY_WINS).metrics for name, model in models.items()]
    assert drop_timings(runs[0]) == drop_timings(runs[1]) and runs[0][0]["kl"] == 0


def test_validation_samples_dev_alone_and_keeps_the_best(tmp_path, monkeypatch, capsys, sampled_prompts, no_dashboard):
    questions = {"dev": "What is two plus five?", "h_frontier": "What is the secret sum?"}
    rows = [{"id": s, "set": s, "prompt": q, "kind": "math", "answer": "7"} for s, q in questions.items()]
    (tmp_path / "source.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "other.txt").write_text("Name a colour.")
    frozen = freeze([str(tmp_path / "source.jsonl")], tmp_path / "frozen").path
    snapshots, validate, correct_counts = [], trainer.Trainer.validate, iter([1, 4, 2, 4])

    def record_and_validate(self):
        snapshots.append(self.policy.get_state()["lm_head.weight"].clone())
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "grade_groups", lambda *_: [(torch.arange(4) < next(correct_counts)).tolist()])
            return validate(self)

    monkeypatch.setattr(trainer.Trainer, "validate", record_and_validate)
    prompts = [*PROMPTS, "Tell me: WHAT is  two plus five?", "what is the secret sum?"]
    options = {"validate_on": frozen, "validate_every": 1, "exclude": [tmp_path / "other.txt"]}
    result = run_training(tmp_path / "run", prompts=prompts, **options)
    assert "Removed 3" in capsys.readouterr().err
    assert set(sampled_prompts) == {*PROMPTS, questions["dev"]} - {"Name a colour."}
    assert [row["val_accuracy"] for row in result.metrics] == [0.25, 1, 0.5, 1]
    assert load_trained(tmp_path / "run/best").lm_head.weight.equal(snapshots[1])
    assert load_trained(result.model).lm_head.weight.equal(snapshots[3]) and not snapshots[1].equal(snapshots[3])


def test_run_without_updates_stops_with_the_cause(tmp_path, no_dashboard):
    model = make_toy_model(eos_token_id=list(range(200)))
    with pytest.raises(SifError, match=r"No update in 2 steps: only 0 of 24 responses reached 6 tokens.*\nUse prompts"):
        run_training(tmp_path, model, patience=2)
    assert len(Run(tmp_path).metrics) == 2
    assert load_trained(run_training(tmp_path, model, patience=9).model).lm_head.weight.equal(model.lm_head.weight)


@pytest.mark.parametrize("redraw_seconds, redraw_count", [(0, 3), (3600, 0)])
def test_dashboard_is_drawn_at_start_at_end_and_when_stale(tmp_path, monkeypatch, redraw_seconds, redraw_count):
    calls = []
    monkeypatch.setattr(loop, "write_page", lambda directory, running=False: calls.append(running))
    monkeypatch.setattr(loop, "REDRAW_SECONDS", redraw_seconds)
    run_training(tmp_path, steps=3)
    assert calls == [True, *[True] * redraw_count, False]


def test_collapse_is_reported_while_it_happens(tmp_path, capsys):
    def reward_brevity(group):
        return [-len(rollout.tokens) for rollout in group.rollouts]

    model = make_toy_model(eos_token_id=list(range(20)), initializer_range=0.02)
    run_training(tmp_path, model, reward=reward_brevity, steps=14, learning_rate=0.05, group_size=16, kl_coef=0)
    stderr = capsys.readouterr().err
    assert stderr.index("Possible collapse: mean length") < stderr.index("step 14/14")
    assert "Possible collapse" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"max_tokens": 512}, "550 tokens"),
        ({"min_votes": 5}, "min_votes"),
        ({"reward": "sfi"}, "no reward 'sfi'"),
        ({"report_to": ["nothing"]}, "tracker 'nothing'"),
        ({"device": "tpu"}, "got 'tpu'"),
    ],
)
def test_invalid_settings_are_rejected_before_the_model_loads(tmp_path, changes, message):
    with pytest.raises(SifError, match=message):
        loop.train("./no/such/model", PROMPTS, TrainConfig(out=tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_long_prompt_is_rejected_or_dropped(tmp_path, capsys, no_dashboard):
    prompts = ["Hi", "x" * 1010]
    with pytest.raises(SifError, match=r"1 of 2 prompts.*prompts\[1\], with 1010 tokens"):
        run_training(tmp_path, prompts=prompts)
    run_training(tmp_path, prompts=prompts, drop_long_prompts=True, steps=1)
    assert "They are dropped" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "metrics.jsonl"])
def test_directory_with_other_files_is_left_unchanged(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(SifError, match="already holds files"):
        loop.train(make_toy_model(), PROMPTS, make_config(tmp_path), make_toy_tokenizer())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_verl_parquet_trains_unchanged(tmp_path, shared, no_dashboard):
    model = make_toy_model(max_position_embeddings=4096)
    run_training(tmp_path, model, shared / "data/math_train_1000.verl.parquet", steps=1)
    assert read_json(tmp_path / "config.json")["resolved"]["prompts"] == 1000


def test_settings_and_help_import_no_torch():
    script = (
        "import sys; from sif_nb.cli.main import main; main(['train', '--help']); assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ | {"COLUMNS": "400"})
    assert "--prompts-per-step" in output and all(name in output for name in REWARDS)


@pytest.mark.parametrize("name", ["paper-sif", "paper-intuitor", "paper-random", "paper-ttt"])
def test_paper_recipe_has_the_papers_settings(name):
    config = read_recipe(name)[2]
    rates = [compute_learning_rate(config, step) for step in range(1, config.steps + 1)]
    actual = (config.steps, rates.index(max(rates)) + 1, config.max_prompt_tokens, config.test_time)
    assert actual == ((80, 8, 1024, True) if name == "paper-ttt" else (115, 11, 512, False))
    assert (config.seed, config.template_options) == (123, {}) and "\\boxed{}" in config.system


def test_max_prompt_tokens_drops_long_prompts(tmp_path, capsys, sampled_prompts, no_dashboard):
    run_training(tmp_path, prompts=["Hi", "x" * 11, "y" * 10], max_prompt_tokens=10, steps=1)
    assert set(sampled_prompts) == {"Hi", "y" * 10} and "Dropped 1 prompts" in capsys.readouterr().err


def test_saved_models_record_their_chat_settings(tmp_path, no_dashboard):
    (tmp_path / "dev.jsonl").write_text('{"question": "What is 1 + 1?", "answer": "2"}')
    changes = {"thinking": False, "system": "Be brief.", "test_time": True, "validate_on": tmp_path / "dev.jsonl"}
    run = run_training(tmp_path / "first", steps=1, lora_rank=1, **changes)
    for name in ("model", "best", "adapter"):
        assert read_chat_settings(run.folder / name) == ChatSettings("Be brief.", {"enable_thinking": False}, True)
    continued = loop.train(run.model, PROMPTS, make_config(tmp_path / "second", steps=1))
    assert read_chat_settings(continued.model) == ChatSettings(trained_on_test_questions=True)
