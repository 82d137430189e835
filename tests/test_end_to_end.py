"""From a benchmark file and three local models to a comparison, through the `sif` command."""

import json
import math

import pytest
import torch
from support.servers import read_stored_rows, run_cli

from sif_nb.cli.main import main
from sif_nb.model.toy import make_toy_model, make_toy_tokenizer

PROBABILITIES_OF_B = {"arm": 0.9, "control": 0.5, "base": 0.1}


def save_guessing_model(directory, probability_of_b):
    """A real transformer that says B with `probability_of_b`, and otherwise A."""
    model, tokenizer = make_toy_model(tie_word_embeddings=False), make_toy_tokenizer()
    with torch.no_grad():
        for weight in model.model.layers.parameters():
            weight.zero_()
        model.model.embed_tokens.weight.fill_(1)
        model.lm_head.weight.fill_(-1)
        for letter, probability in {"A": 1 - probability_of_b, "B": probability_of_b}.items():
            model.lm_head.weight[tokenizer.encode(letter)] = math.log(probability) / model.config.hidden_size
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def run_cli_checked(*arguments):
    result = run_cli(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_freeze_eval_report_compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("dev", "h_test"):
        rows = [{"id": f"{name}{i}", "prompt": f"{name} {i}?", "kind": "choice", "answer": "B"} for i in range(12)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_cli_checked("freeze", "dev.jsonl", "h_test=h_test.jsonl", "--max-tokens", 1, "--out", "set")
    testset, accuracies = ["--testset", "set/testset.jsonl"], {}
    for name, probability_of_b in PROBABILITIES_OF_B.items():
        save_guessing_model(tmp_path / f"{name}-model", probability_of_b)
        # In this process, which has already imported torch.
        main(["eval", *testset, "--model", f"{name}-model", "--out-dir", name, "--set", "dev", "h_test", "--final"])
        texts = [row["text"] for row in read_stored_rows(tmp_path / name) if row["id"].startswith("h_test")]
        accuracies[name] = texts.count("B") / (12 * 16)
        assert len(texts) == 12 * 16 and accuracies[name] == pytest.approx(probability_of_b, abs=0.12)

    run_cli_checked("report", *testset, "--grades", "arm/grades_*.jsonl", "--ks", "1,8,16", "--out", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["sets"]["h_test"]["pass_at"]["1"] == pytest.approx(accuracies["arm"])

    columns = [part for name in PROBABILITIES_OF_B for part in (f"--{name}", name)]
    stdout = run_cli_checked("compare", *testset, *columns, "--ks", "1,8,16", "--out", "comparison.json")
    held_out = json.loads((tmp_path / "comparison.json").read_text())["sets"]["h_test"]
    assert {name: column["pass_at"]["1"] for name, column in held_out["columns"].items()} == pytest.approx(accuracies)
    assert held_out["touched_by"] == 3 and held_out["differences"]["base"]["1"]["finding"] == "gain"
    percentage = f"{100 * accuracies['arm']:.1f}"
    assert percentage in stdout and percentage in (tmp_path / "comparison.html").read_text()
