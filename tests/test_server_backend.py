"""Sampling from a real `transformers serve`, and from a server that fails."""

import asyncio
import json
import socket
import threading
from collections import Counter

import pytest
from support.servers import (
    freeze_numbers,
    get_prompt,
    make_completion,
    make_keys,
    read_stored_keys,
    read_stored_rows,
    run_cli,
    run_mock_server,
    run_transformers_serve,
    save_toy_model,
)

from sif_nb.data.answer_extraction import extract_math_answer
from sif_nb.data.protocol import SamplingConfig
from sif_nb.errors import SifError
from sif_nb.evaluate.manifest import get_applied_settings, read_manifest
from sif_nb.evaluate.sample import evaluate, sample

EXAMPLES = [{"prompt": "Say 9", "response": "9"}]


@pytest.fixture(scope="module")
def real_server(tmp_path_factory):
    """A server whose model's own settings would decode greedily, with a penalty."""
    directory = tmp_path_factory.mktemp("real")
    model = save_toy_model(directory / "model", generation={"do_sample": False, "repetition_penalty": 5.0})
    with run_transformers_serve(model, directory / "server.log") as url:
        yield str(model), url


@pytest.fixture
def server():
    with run_mock_server() as running:
        yield running


@pytest.fixture
def run(tmp_path, server):
    testset = freeze_numbers(tmp_path)
    return lambda **options: sample(testset, "toy", tmp_path / "out", **{"base_url": server.url, "n": 2} | options)


@pytest.mark.slow
def test_transformers_serve_samples_by_seed_and_resumes(real_server, tmp_path):
    (model, url), testset = real_server, freeze_numbers(tmp_path, dev_count=2)
    options = {"base_url": url, "max_tokens": 12}
    assert sample(testset, model, tmp_path / "a", n=2, shard="1/2", **options) == 2
    assert sample(testset, model, tmp_path / "a", n=4, **options) == 6
    assert read_stored_keys(tmp_path / "a") == make_keys(range(2), 4)
    texts = {(row["id"], row["k"]): row["text"] for row in read_stored_rows(tmp_path / "a")}
    assert len({texts["p0", k] for k in range(4)}) == 4
    sample(testset, model, tmp_path / "b", n=4, **options)
    assert {(row["id"], row["k"]): row["text"] for row in read_stored_rows(tmp_path / "b")} == texts
    manifest = read_manifest(tmp_path / "a")
    assert manifest.model_id.startswith(f"served:{model}") and manifest.seeds == [1234, 1235, 1236, 1237]
    assert "top_k" not in manifest.sent and json.loads(manifest.sent["generation_config"])["do_sample"]


@pytest.mark.parametrize(
    "protocol",
    [
        SamplingConfig(),
        SamplingConfig(examples=EXAMPLES, chat_options={"enable_thinking": True}),
        SamplingConfig(examples=EXAMPLES, template="Q: {question}\nA:", stop=["a", "e", "0"]),
    ],
)
@pytest.mark.slow
def test_transformers_serve_matches_local_backend_at_temperature_zero(real_server, tmp_path, monkeypatch, protocol):
    import torch

    monkeypatch.setattr("sif_nb.model.loading.select_compute_dtype", lambda device: torch.float32)
    (model, url), testset = real_server, freeze_numbers(tmp_path, dev_count=3, protocol=protocol)
    options = {"n": 1, "temperature": 0.0, "max_tokens": 40, "system": "Be brief."}
    sample(testset, model, tmp_path / "served", base_url=url, **options)
    sample(testset, model, tmp_path / "local", device="cpu", **options)
    served, local = (
        sorted(read_stored_rows(tmp_path / name), key=lambda row: row["id"]) for name in ("served", "local")
    )
    assert served == local and len(local) == 3
    served, local = (get_applied_settings(read_manifest(tmp_path / name)) for name in ("served", "local"))
    assert served == local


@pytest.mark.slow
def test_transformers_serve_in_greedy_mode_is_rejected(real_server, tmp_path, monkeypatch):
    monkeypatch.setattr("sif_nb.evaluate.openai_backend.build_optional_fields", lambda *arguments: {})
    with pytest.raises(SifError, match="ignores temperature"):
        sample(freeze_numbers(tmp_path), real_server[0], tmp_path / "out", base_url=real_server[1], max_tokens=4)
    assert read_stored_keys(tmp_path / "out") == []


@pytest.mark.slow
def test_transformers_serve_rejects_another_model(real_server, tmp_path):
    with pytest.raises(SifError, match="pinned to"):
        sample(freeze_numbers(tmp_path), "another", tmp_path / "out", base_url=real_server[1])


def test_request_carries_one_seed_and_the_whole_protocol(run, server, tmp_path):
    run(n=3, chat_options={"enable_thinking": False})
    actual = sorted((get_prompt(request), request.pop("seed")) for request in server.requests)
    assert actual == [(f"Say {i}", seed) for i in range(5) for seed in (1234, 1235, 1236)]
    sent = read_manifest(tmp_path / "out").sent
    for request in server.requests:
        assert request == {"model": "toy", "messages": [{"role": "user", "content": get_prompt(request)}], **sent}
    protocol = {"temperature": 1.0, "top_p": 0.95, "max_tokens": 16384}
    assert (protocol | {"top_k": 0, "min_p": 0, "repetition_penalty": 1}).items() <= sent.items()
    variables = {"enable_thinking": False, "reasoning_effort": "medium", "date_string": "26 Jul 2024"}
    assert variables.items() <= sent["chat_template_kwargs"].items()
    assert sent.keys().isdisjoint({"n", "reasoning_effort"})


def test_concurrency_is_reached_and_not_exceeded(run, server):
    barrier, semaphore, over_limit = threading.Barrier(5, timeout=60), threading.Semaphore(5), []

    def wait_for_other_requests(request):
        over_limit.append(not semaphore.acquire(blocking=False))
        barrier.wait()
        semaphore.release()

    server.on_sample = wait_for_other_requests
    assert run(n=4, concurrency=5, retries=0) == 20
    assert not any(over_limit)


FAILURES = {
    "500": (500, {"error": "boom"}),
    "429": (429, {"error": "slow down"}),
    "dropped": "drop",
    "html": (200, "<html>a proxy</html>"),
    "no choices": (200, {"choices": []}),
    "aborted": make_completion("half an ans", finish_reason="abort"),
    "null content": make_completion(None, finish_reason=None),
    "empty content": make_completion("", finish_reason=None),
    "no tokens": make_completion("", finish_reason="length", token_count=0),
    "filtered": make_completion("", finish_reason="content_filter"),
    "unknown finish reason": make_completion("half an ans", finish_reason="insufficient_system_resource"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_transient_failure_is_retried(run, server, tmp_path, failure):
    attempts = Counter()

    def fail_once(request):
        attempts[key := (get_prompt(request), request["seed"])] += 1
        return FAILURES[failure] if attempts[key] == 1 else None

    server.on_sample = fail_once
    run()
    assert read_stored_keys(tmp_path / "out") == make_keys(range(5), 2) and set(attempts.values()) == {2}
    assert all(row["text"].startswith(r"\boxed") for row in read_stored_rows(tmp_path / "out"))


@pytest.mark.parametrize("failure", FAILURES)
def test_permanent_failure_is_listed_and_other_problems_finish(run, server, tmp_path, failure):
    server.on_sample = lambda request: FAILURES[failure] if get_prompt(request) == "Say 2" else None
    with pytest.raises(SifError, match=r"(?s)1 problem\(s\) lack samples \('p2'\).*again"):
        run(retries=1, concurrency=1)
    assert read_stored_keys(tmp_path / "out") == make_keys([0, 1, 3, 4], 2)
    server.on_sample = lambda request: None
    assert run() == 2 and read_stored_keys(tmp_path / "out") == make_keys(range(5), 2)


def test_request_without_reply_times_out(run, server):
    release = threading.Event()
    server.on_sample = lambda request: release.wait(60) and None
    with pytest.raises(SifError, match="--timeout"):
        run(retries=0, timeout=1)
    release.set()


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_null_content_is_a_sample_and_is_not_retried(run, server, tmp_path, field):
    server.on_sample = lambda request: make_completion(
        None, "length", token_count=16384, **{field: r"Perhaps \boxed{0}"}
    )
    assert run() == len(server.requests) == 10
    actual = {(row["text"], row["reasoning"], row["finish_reason"]) for row in read_stored_rows(tmp_path / "out")}
    assert actual == {("", r"Perhaps \boxed{0}", "length")}


@pytest.mark.parametrize(
    "reply",
    [
        (400, {"error": {"message": "This model's maximum context length is 8192 tokens. However, you requested"}}),
        (400, {"error": {"message": "max_tokens=16384 cannot be greater than max_model_len=8192"}}),
        make_completion("cut by the context", "length", token_count=4000),
    ],
)
def test_small_context_is_named_and_leaves_the_directory_free(run, server, tmp_path, reply):
    server.on_sample = lambda request: reply if request["max_tokens"] > 4000 else None
    with pytest.raises(SifError, match=r"server's context.*--max-tokens"):
        run()
    assert read_stored_keys(tmp_path / "out") == [] and run(max_tokens=4000) == 10


@pytest.mark.parametrize("text", [lambda request: "Always this", lambda request: f"Planet {request['seed']}"])
def test_server_that_ignores_temperature_gets_no_problem(run, server, text):
    server.on_probe = lambda request: make_completion(text(request))
    with pytest.raises(SifError, match="ignores temperature"):
        run()
    assert server.requests == []


def test_truncated_reasoning_after_a_template_opening_is_not_graded(run, server, tmp_path):
    server.on_probe = lambda request: make_completion("Easy.</think>yes") if request["max_tokens"] > 24 else None
    server.on_sample = lambda request: make_completion(r"Perhaps \boxed{0}, but", "length", token_count=16384)
    run()
    assert [extract_math_answer(row["text"]) for row in read_stored_rows(tmp_path / "out")] == [None] * 10


def test_chat_options_are_never_dropped(run, server):
    server.on_probe = lambda request: (422, {"detail": "no kwargs"}) if "chat_template_kwargs" in request else None
    with pytest.raises(SifError, match="no kwargs"):
        run(chat_options={"enable_thinking": False})
    assert run() == 10


def test_model_change_during_a_run_stops_it(run, server, tmp_path):
    server.on_sample = lambda request: make_completion("1", model="other") if get_prompt(request) == "Say 4" else None
    with pytest.raises(SifError, match="now runs other, not toy"):
        run()
    assert read_stored_keys(tmp_path / "out") == make_keys(range(4), 2)
    server.model_name = "other"
    with pytest.raises(SifError, match="belongs to model toy"):
        sample(tmp_path / "set", "other", tmp_path / "out", base_url=server.url, n=2)


def test_sample_runs_inside_an_event_loop(run):
    async def cell():
        return run()

    assert asyncio.run(cell()) == 10


def test_unreachable_server_gives_one_line_without_credentials(tmp_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{closed_port.getsockname()[1]}/v1"
        paths = ["--testset", freeze_numbers(tmp_path).path, "--out-dir", tmp_path / "out"]
        result = run_cli("sample", *paths, "--model", "toy", "--base-url", url, "--retries", 0)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "does not answer" in line and "secret" not in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://127.0.0.1:port/v1", "http://[::1"])
def test_invalid_url_is_named(run, url):
    with pytest.raises(SifError, match="is not a URL"):
        run(base_url=url)


def test_rejected_prompts_are_all_listed_and_the_others_are_graded(server, tmp_path):
    server.on_sample = lambda request: (400, {"error": "flagged"}) if get_prompt(request)[-1] in "03" else None
    with pytest.raises(SifError, match=r"2 problem\(s\) lack samples \('p0', 'p3'\).*flagged"):
        evaluate(freeze_numbers(tmp_path), "toy", tmp_path / "out", 1, base_url=server.url, n=4, concurrency=2)
    assert read_stored_keys(tmp_path / "out", "grades") == make_keys([1, 2, 4], 4)


def test_server_outage_stops_the_run_at_once(run, server, tmp_path):
    def fail_after_three_requests(request):
        return (503, {"error": "down"}) if len(server.requests) > 3 else None

    server.on_sample = server.on_probe = fail_after_three_requests
    with pytest.raises(SifError, match="503"):
        run(n=16, retries=0, concurrency=1)
    assert len(server.requests) == 4 and len(read_stored_keys(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("reported", "listed", "is_accepted"),
    [
        ("base", None, False),
        ("toy2", None, False),
        ("toy-1000", None, False),
        (None, ["base"], False),
        ("toy-2026-03-01", None, True),
        ("toy@main", None, True),
        (None, ["base", "toy"], True),
    ],
)
def test_reported_model_must_be_the_requested_one(run, server, tmp_path, reported, listed, is_accepted):
    server.model_name, server.listed_models = reported, listed
    if is_accepted:
        assert run() == 10 and read_manifest(tmp_path / "out").model == (reported or "toy")
    else:
        with pytest.raises(SifError, match="model is 'toy', but the server runs"):
            run()
        assert not server.requests and not (tmp_path / "out").exists()


def test_ollama_is_rejected(run, server):
    server.on_probe = lambda request: (200, make_completion("Hi")[1] | {"system_fingerprint": "fp_ollama"})
    with pytest.raises(SifError, match="Ollama"):
        run()
    assert not server.requests


def test_server_that_ignores_the_thinking_switch_is_rejected(run, server):
    server.on_probe = lambda request: make_completion("yes", reasoning="Let me think.")
    with pytest.raises(SifError, match="still reasons"):
        run(thinking=False)
    assert not server.requests


def test_truncated_replies_are_reasoning_if_no_probe_finishes(server, tmp_path):
    def answer_probe(request):
        return make_completion(f"Wait {request['temperature'] and request['seed']}", "length", token_count=2048)

    server.on_probe = answer_probe
    server.on_sample = lambda request: make_completion(rf"So \boxed{{{get_prompt(request)[-1]}}}", "length", "toy", 99)
    evaluate(freeze_numbers(tmp_path), "toy", tmp_path / "out", 1, base_url=server.url, n=2, max_tokens=99)
    assert [row["verdict"] for row in read_stored_rows(tmp_path / "out", "grades")] == ["no_answer"] * 10
    assert read_manifest(tmp_path / "out").opening is None


def test_truncated_replies_are_answers_if_the_model_does_not_think(run, server, tmp_path):
    server.on_sample = lambda request: make_completion(r"It is \boxed{0}. Next", "length", token_count=16384)
    run()
    assert {row["text"] for row in read_stored_rows(tmp_path / "out")} == {r"It is \boxed{0}. Next"}
    assert read_manifest(tmp_path / "out").opening == ""


def get_effort_variable(request):
    return request.get("chat_template_kwargs", {}).get("reasoning_effort")


@pytest.mark.parametrize(
    "reply", [(400, {"error": "low or high"}), (500, {"error": "low or high"}), make_completion("<think>Hmm</think>")]
)
def test_default_effort_is_dropped_and_not_recorded_where_it_does_harm(run, server, tmp_path, reply):
    server.on_probe = lambda request: reply if get_effort_variable(request) else None
    assert run() == 10
    assert not any("reasoning_effort" in json.dumps(request) for request in server.requests)
    assert read_manifest(tmp_path / "out").protocol["reasoning_effort"] is None


def test_chosen_effort_is_sent_but_switches_no_thinking_on(run, server, tmp_path):
    run(reasoning_effort="high")
    assert server.requests[-1]["reasoning_effort"] == get_effort_variable(server.requests[-1]) == "high"
    server.on_probe = lambda request: make_completion("", reasoning="Hmm") if "reasoning_effort" in request else None
    sample(tmp_path / "set", "toy", tmp_path / "vllm", base_url=server.url, n=1, reasoning_effort="high")
    assert "reasoning_effort" not in server.requests[-1] and get_effort_variable(server.requests[-1]) == "high"


def test_chosen_effort_that_the_server_rejects_is_an_error(run, server):
    server.on_probe = lambda request: (400, {"error": "no effort"}) if "effort" in json.dumps(request) else None
    with pytest.raises(SifError, match="no effort"):
        run(reasoning_effort="medium")


def test_hosted_reasoning_model_gets_max_completion_tokens(run, server):
    def answer_probe(request):
        if "max_tokens" in request:
            return 400, {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}}
        if unsupported := request.keys() - supported or request["temperature"] != 1:
            return 400, {"error": {"message": f"Unsupported: {unsupported}"}}
        return make_completion("", "length") if request["max_completion_tokens"] < 100 else None

    supported = {"model", "messages", "seed", "temperature", "max_completion_tokens", "reasoning_effort"}
    server.on_probe = answer_probe
    with pytest.raises(SifError, match="top_p"):
        run()
    assert run(top_p=1.0, reasoning_effort="low") == 10
    assert server.requests[0].keys() == supported and server.requests[0]["max_completion_tokens"] == 16384


def test_template_goes_to_the_completions_endpoint_and_stop_strings_always_apply(server, tmp_path):
    testset = freeze_numbers(tmp_path, protocol=SamplingConfig(template="Q: {question}\nA:", examples=EXAMPLES))
    server.on_sample = lambda request: make_completion(" 0\nQ: Say 8\nA: 8", "length", token_count=16384)
    sample(testset, "toy", tmp_path / "out", base_url=server.url, n=1, concurrency=1)
    request = server.requests[0]
    assert (request["prompt"], request["stop"]) == ("Q: Say 9\nA: 9\n\nQ: Say 0\nA:", ["\nQ:"])
    assert "chat_template_kwargs" not in request
    assert {(row["text"], row["finish_reason"]) for row in read_stored_rows(tmp_path / "out")} == {(" 0", "stop")}


def test_format_1_directory_resumes_with_its_own_request_fields(run, server, tmp_path):
    protocol = {"temperature": 1.0, "top_p": 0.95, "max_tokens": 16384, "reasoning_effort": "medium"}
    run(n=1)
    manifest = json.loads((tmp_path / "out/run.json").read_text())
    names = ("model", "model_id", "testset_sha256", "protocol", "sets", "seeds", "touches")
    manifest = {name: manifest[name] for name in names} | {"format_version": 1, "sent": protocol}
    (tmp_path / "out/run.json").write_text(json.dumps(manifest))
    assert [run(n=2), run(n=3)] == [5, 5]
    assert {name: server.requests[-1][name] for name in server.requests[-1].keys() - {"model", "messages", "seed"}} == (
        protocol
    )
