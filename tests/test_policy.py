"""The gradient and the update, against the plain forward pass and against TRL."""

from dataclasses import replace

import pytest
import torch
from support.toys import (
    CPU,
    FAMILIES,
    assert_gradients_close,
    compute_gradients,
    compute_plain_logprobs,
    make_config,
    make_examples,
    make_model,
    make_updated_policy,
)
from torch.nn.utils.rnn import pad_sequence

from sif_nb.model import packing
from sif_nb.model.attention import compile_layers
from sif_nb.model.cloning import clone_with_shared_parameters
from sif_nb.model.scoring import Scorer, compute_token_logprobs
from sif_nb.model.toy import make_toy_model, make_toy_tokenizer
from sif_nb.train.distributed import DistributedContext
from sif_nb.train.memory import measure_activation_bytes
from sif_nb.train.micro_batches import TrainingExample
from sif_nb.train.policy import Policy


def compute_plain_loss(model, reference, temperature):
    loss = 0
    for e in make_examples():
        logp = compute_plain_logprobs(model, e.prompt, e.response, temperature)
        d = compute_plain_logprobs(reference, e.prompt, e.response, temperature).detach() - logp
        loss = loss + e.weight * (-e.advantage * logp + 0.3 * (d.exp() - d - 1)).sum()
    return loss


@pytest.mark.parametrize("name", FAMILIES)
def test_gradient_matches_plain_forward(name):
    reference = make_model(name)
    policy = make_updated_policy(reference, temperature=0.8)
    assert policy.describe()["packed"] == (name not in ("lfm2", "recurrent_gemma", "qwen3_5_text"))
    assert policy.describe()["head"] == "sliced"
    model = policy.export_model()
    compute_plain_loss(model, reference, 0.8).backward()
    expected = {key: weight.grad for key, weight in model.named_parameters()}
    assert_gradients_close(compute_gradients(policy, make_examples()), expected)


@pytest.mark.parametrize("tokens", [1, 17, 30])
def test_gradient_is_independent_of_micro_batch_size(tokens):
    expected = compute_gradients(make_updated_policy(make_toy_model(), micro_batch_tokens=1000), make_examples())
    assert_gradients_close(
        compute_gradients(make_updated_policy(make_toy_model(), micro_batch_tokens=tokens), make_examples()), expected
    )


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])  # Gemma 4 passes keys and values between layers.
def test_activation_checkpointing_keeps_the_gradient(monkeypatch, name):
    plain = make_updated_policy(make_model(name))
    monkeypatch.setattr("sif_nb.train.memory.get_memory_budget", lambda device: 0)
    policy = make_updated_policy(make_model(name))
    assert policy.describe()["recomputes"] and not plain.describe()["recomputes"]
    assert measure_activation_bytes(policy.scorer, 20) < measure_activation_bytes(plain.scorer, 20) / 4
    assert_gradients_close(compute_gradients(policy, make_examples()), compute_gradients(plain, make_examples()))


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_lora_trains_the_adapter_against_the_model_without_it(name):
    base = make_model(name)
    before = {key: value.clone() for key, value in base.state_dict().items()}
    policy = make_updated_policy(base, lora_rank=2)
    assert all("lora_" in key for key in policy.weights)
    adapted = policy.export_model(merge=False)
    compute_plain_loss(adapted, base, 1.0).backward()
    expected = {key: w.grad for key, w in adapted.get_base_model().named_parameters() if w.requires_grad}
    assert_gradients_close(compute_gradients(policy, make_examples()), expected)
    merged = policy.export_model()
    assert type(merged) is type(base) and merged.state_dict().keys() == before.keys()
    actual, expected = (compute_plain_logprobs(model, [1, 2], [3, 4]) for model in (merged, adapted))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(base.state_dict(), before, atol=0, rtol=0)


def test_bf16_gradient_is_close_to_float32():
    batch = [
        TrainingExample([5, 6, 7], [(7 * t * t + i) % 257 for t in range(150)], (-1.0) ** i, 0.01) for i in range(2)
    ]
    exact, rounded = (
        compute_gradients(
            Policy(make_toy_model(), make_config("unused", precision=name), DistributedContext(CPU), length=160), batch
        )
        for name in ("float32", "bfloat16")
    )
    for name, value in exact.items():
        assert (rounded[name] - value).norm() < 0.08 * value.norm(), name


def test_bf16_model_has_float32_master_weights():
    model = make_toy_model().bfloat16()
    policy = Policy(model, make_config("unused", precision="bfloat16"), DistributedContext(CPU), length=20)
    assert policy.update(make_examples(), learning_rate=3e-6)["kl"] == 0
    assert {tensor.dtype for tensor in policy.get_state().values()} == {torch.float32}
    change = policy.weights["lm_head.weight"] - model.lm_head.weight.float()
    assert 2e-6 < change.abs().median() < 4e-6


@pytest.mark.parametrize("advantage", [torch.nan, torch.inf])
def test_non_finite_gradient_skips_the_update(advantage):
    policy = make_updated_policy(make_toy_model())
    before = {name: tensor.clone() for name, tensor in policy.get_state().items()}
    assert not policy.update([*make_examples(), TrainingExample([1], [2, 3], advantage, 0.1)], learning_rate=1e-3)[
        "updated"
    ]
    torch.testing.assert_close(policy.get_state(), before, atol=0, rtol=0)
    assert policy.update(make_examples(), learning_rate=1e-3)["updated"]


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_packing_matches_plain_forward_across_attention_blocks(name):
    model = make_model(name).eval()
    model.config.max_position_embeddings = 2048
    prompt, response = list(range(130)), [(7 * t * t) % 257 for t in range(1000)]  # Long enough to be recomputed.
    scorer = Scorer(model, 1130)
    assert scorer.paths.packed
    actual, expected = scorer([prompt], [response]), compute_plain_logprobs(model, prompt, response)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = dict(model.named_parameters())
    gradients = (torch.autograd.grad(x.mean(), list(weights.values())) for x in (actual, expected))
    assert_gradients_close(*(dict(zip(weights, values, strict=True)) for values in gradients))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bloom", "mpt", "mamba"])
def test_model_without_attention_hook_trains_unpacked(name):
    reference = make_toy_model(name)
    policy = make_updated_policy(reference)
    assert not policy.describe()["packed"]
    model = policy.export_model()
    compute_plain_loss(model, reference, 1.0).backward()
    expected = {key: weight.grad for key, weight in model.named_parameters()}
    assert_gradients_close(compute_gradients(policy, make_examples()), expected)


def test_rejected_packing_is_logged_once_and_recorded(monkeypatch, capsys):
    def fail(*arguments):
        raise TypeError("unexpected keyword")

    monkeypatch.setattr(packing, "causal_attention", fail)
    assert not make_updated_policy(make_toy_model()).describe()["packed"]
    assert capsys.readouterr().err.count("Not using packing: TypeError: unexpected keyword") == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_sampling_model_follows_updates_in_place(precision, lora_rank):
    policy = make_updated_policy(make_toy_model(), precision=precision, lora_rank=lora_rank)
    model = policy.get_sampling_model()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    policy.update(make_examples(), learning_rate=3e-2)
    assert policy.get_sampling_model() is model
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    expected = {name: weight.to(model.dtype) for name, weight in policy.export_model().state_dict().items()}
    torch.testing.assert_close(model.state_dict(), expected, atol=8e-3 if precision == "bfloat16" else 0, rtol=0)


def test_lora_in_bf16_exports_the_frozen_weights_unrounded():
    model = make_toy_model()
    exported = make_updated_policy(model, precision="bfloat16", lora_rank=2).export_model()
    assert exported.lm_head.weight.equal(model.lm_head.weight)


def test_logprob_gap_is_the_mean_absolute_difference():
    model = make_toy_model()
    examples = []
    for example, error in zip(make_examples(2), (0.1, -0.3), strict=True):  # Of 14 and 5 tokens.
        logprobs = compute_token_logprobs(model, [example.prompt], [example.response]).detach()
        examples.append(replace(example, sampler_logprobs=logprobs + error))
    policy = Policy(model, make_config("unused"), DistributedContext(CPU), length=20)
    assert policy.update(examples, 1e-3)["logprob_gap"] == pytest.approx((14 * 0.1 + 5 * 0.3) / 19, abs=1e-5)
    assert policy.update(make_examples(), 1e-3)["logprob_gap"] is None


def test_gradient_norms_match_plain_forward_and_leave_no_gradient():
    policy = make_updated_policy(make_toy_model())
    model, responses = policy.export_model(), [[3, 4, 5], [6]]
    expected = []
    for response in responses:
        gradients = torch.autograd.grad(
            -compute_plain_logprobs(model, [1, 2], response).mean(), list(model.parameters())
        )
        expected.append(torch.nn.utils.get_total_norm(gradients).item())
    assert policy.compute_gradient_norms([1, 2], responses) == pytest.approx(expected, rel=1e-4)
    assert all(weight.grad is None for weight in policy.weights.values())


def test_gradient_matches_trl(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    reference = make_toy_model()
    reference.save_pretrained(tmp_path)
    policy = make_updated_policy(reference, temperature=0.8)
    model = clone_with_shared_parameters(policy.export_model(), lambda weight: weight.detach().clone())
    model.config._name_or_path = str(tmp_path)
    rows = [*make_examples(), TrainingExample([1, 2], [3, 4, 5], 2.0, 0.0)]  # The last is filtered.
    selected = [TrainingExample(e.prompt, e.response, e.advantage, 1 / (6 * len(e.response))) for e in rows[:-1]]

    options = {"loss_type": "grpo", "use_bias_correction_kl": False, "beta": 0.3, "temperature": 0.8}
    sizes = {"per_device_train_batch_size": 6, "num_generations": 3, "gradient_checkpointing": False}
    arguments = GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[], **options, **sizes)
    prompts = Dataset.from_dict({"prompt": ["a", "b"]})
    trl = GRPOTrainer(model, lambda **_: 0, arguments, prompts, processing_class=make_toy_tokenizer())
    trl.current_gradient_accumulation_steps = 1

    def pad_rows(values, side="right"):
        return pad_sequence([torch.as_tensor(value) for value in values], batch_first=True, padding_side=side)

    batch = {
        "prompt_ids": pad_rows([e.prompt for e in rows], "left"),
        "prompt_mask": pad_rows([[1] * len(e.prompt) for e in rows], "left"),
        "completion_ids": pad_rows([e.response for e in rows]),
        "completion_mask": pad_rows([[int(e.weight > 0)] * len(e.response) for e in rows]),
        "advantages": torch.tensor([e.advantage for e in rows]),
        "ref_per_token_logps": pad_rows(
            [compute_plain_logprobs(reference, e.prompt, e.response, 0.8).detach() for e in rows]
        ),
    }
    trl.compute_loss(trl.model.train(), batch).backward()
    assert_gradients_close(
        compute_gradients(policy, selected), {name: weight.grad for name, weight in model.named_parameters()}
    )


def test_compiled_layers_serve_any_number_of_sequences():
    scorer, graphs = Scorer(make_model("qwen3"), length=100), []
    compile_layers(scorer.model)

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    graph_counts = []
    with torch.compiler.set_stance(force_backend=record_graph):
        for count in (2, 3, 5):
            scorer([[1, 2, index] for index in range(count)], [[5] * (20 + index) for index in range(count)])
            graph_counts.append(len(graphs))
    assert graph_counts[0] == graph_counts[-1] > 0
