"""The sampler against each model's plain forward pass."""

from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from support.sampling import (
    REQUESTS,
    STOP_TOKEN_IDS,
    assert_same_rollouts,
    index_rollouts,
    sample_rollouts,
    set_block_size,
)
from support.toys import CPU, FAMILIES, compute_plain_logits, make_model

from sif_nb.certainty import token_self_certainty
from sif_nb.errors import SifError
from sif_nb.model import decoders, fast_paths
from sif_nb.model.chat import get_stop_token_ids
from sif_nb.model.cloning import clone_with_shared_parameters
from sif_nb.model.decoders import PaddedDecoder, PagedDecoder, PlainDecoder
from sif_nb.model.devices import select_compute_dtype
from sif_nb.model.loading import load_model, load_tokenizer
from sif_nb.model.prepacking import PrepackedLinear, prepack_linear_layers
from sif_nb.model.sampler import Sampler, SamplingRequest, select_decoder
from sif_nb.model.token_sampling import UniformStream, sample_top_p
from sif_nb.model.toy import make_toy_model, make_toy_tokenizer


@pytest.mark.parametrize("name", FAMILIES)
def test_family_samples_as_its_plain_forward(name, capsys):
    model = make_model(name)
    rollouts = sample_rollouts(model, temperature=0.7, max_batch_size=5)
    assert "IndexError" not in capsys.readouterr().err, "on a GPU, no fallback can follow a probe that is out of bounds"
    assert model.training, "the caller's model was changed"
    assert_same_rollouts(rollouts, sample_rollouts(model, temperature=0.7, decoder_class=PlainDecoder))
    for rollout in rollouts.values():
        logits = compute_plain_logits(model, REQUESTS[rollout.request_index].prompt, rollout.tokens).double() / 0.7
        torch.testing.assert_close(rollout.certainty.double(), token_self_certainty(logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "qwen3", "qwen3_moe", "phi", "granite", "gpt2", "cohere", "mistral", "gemma2"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_only_family_gets_the_paged_decoder(name, dtype):
    assert select_decoder(make_model(name).eval().to(dtype), 1000) is PagedDecoder


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_padded_decoder_equals_plain_decoder(name):
    padded, plain = (sample_rollouts(make_model(name), decoder_class=cls) for cls in (PaddedDecoder, PlainDecoder))
    assert_same_rollouts(padded, plain)


def test_cache_fits_the_budget_when_head_sizes_differ_by_layer(monkeypatch):
    model = make_model("gemma4_text")
    monkeypatch.setattr(decoders, "get_memory_budget", lambda device: 10**6)
    decoder = PagedDecoder(model)
    block_count = decoder.allocate_cache(1, 10**6)
    block_bytes = sum(cache.keys[0].nbytes + cache.values[0].nbytes for cache in decoder.caches.values())
    assert len({cache.keys.shape[3] for cache in decoder.caches.values()}) == 2
    assert block_count == 10**6 // block_bytes
    padded = PaddedDecoder(model)
    assert 128 > padded.estimate_max_batch_size(100) > padded.estimate_max_batch_size(1000) >= 1


requests = st.builds(
    SamplingRequest,
    st.lists(st.integers(0, 256), min_size=1, max_size=9),
    st.lists(st.integers(0, 99), min_size=1, max_size=4),
    st.integers(1, 10),
)


@given(st.lists(requests, min_size=1, max_size=5), st.integers(1, 9), st.integers(1, 60))
def test_response_does_not_depend_on_batch_or_cache_size(requests, batch_size, cache_tokens):
    model, decoder_class = make_toy_model("qwen3"), set_block_size(PagedDecoder, 2)
    limits = {"max_batch_size": batch_size, "max_cache_tokens": cache_tokens}
    actual = sample_rollouts(model, requests, top_p=0.9, decoder_class=decoder_class, **limits)
    assert_same_rollouts(actual, sample_rollouts(model, requests, top_p=0.9, decoder_class=PlainDecoder))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_preempted_response_equals_plain_forward(name):
    prefilled_lengths = []

    class RecordingDecoder(PagedDecoder):
        def prefill(self, sequences):
            prefilled_lengths.extend(len(sequence.tokens) for sequence in sequences)
            super().prefill(sequences)

    model = make_model(name)
    requests = [SamplingRequest(list(range(70)), [0, 1], 70), SamplingRequest([7], [0], 66)]
    actual = sample_rollouts(model, requests, set(), decoder_class=RecordingDecoder, max_cache_tokens=6 * 64)
    assert max(prefilled_lengths) > 0, "nothing was preempted"
    assert_same_rollouts(actual, sample_rollouts(model, requests, set(), decoder_class=PlainDecoder))


class MultiStepDecoder(PagedDecoder):
    """Appends several tokens per call, as the graph decoder does."""

    step_count = 5

    def decode(self, sequences, temperature, top_p):
        for _ in range(min(5, *(sequence.max_tokens - len(sequence.tokens) for sequence in sequences))):
            super().decode(sequences, temperature, top_p)


@pytest.mark.parametrize("decoder_class", [PagedDecoder, MultiStepDecoder])
def test_response_ends_at_the_first_stop_token_or_stop_condition(decoder_class):
    model, seeds, counts = make_toy_model(), list(range(20)), []
    full = sample_rollouts(model, [SamplingRequest([1], seeds, 18)], set())
    request = SamplingRequest([1], seeds, 18, should_stop=lambda tokens: max(tokens) > 245)
    rollouts = index_rollouts(
        Sampler(model, {*range(10)}, decoder_class=decoder_class).stream([request], counts.append)
    )
    assert {rollout.finished for rollout in rollouts.values()} == {True, False}
    for key, rollout in rollouts.items():
        end = next((index + 1 for index, token in enumerate(full[key].tokens) if not 10 <= token <= 245), None)
        assert (rollout.tokens, rollout.finished) == (full[key].tokens[:end], end is not None)
        torch.testing.assert_close(rollout.logprobs, full[key].logprobs[:end])
    assert sum(counts) == sum(len(rollout.tokens) for rollout in rollouts.values())


def make_wide_model():
    return make_toy_model("phi", hidden_size=256, intermediate_size=256, head_dim=64, initializer_range=0.02)


@pytest.mark.parametrize("dtype", dict.fromkeys([torch.float32, select_compute_dtype(CPU)]), ids=str)
def test_prepacked_layers_equal_plain_layers(dtype):
    model, input_ids = make_wide_model().to(dtype), torch.tensor([[1, 2, 3]])
    torch.nn.init.normal_(model.lm_head.bias)
    packed = prepack_linear_layers(model)
    assert isinstance(packed.lm_head, PrepackedLinear) == torch.backends.mkldnn.is_available()
    with torch.no_grad():
        tolerance = 16 * torch.finfo(dtype).eps
        torch.testing.assert_close(packed(input_ids).logits, model(input_ids).logits, atol=tolerance, rtol=1e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_sampler_packs_each_matrix_once_and_leaves_the_model_unchanged(monkeypatch):
    model, pack = make_wide_model(), Mock(wraps=torch.ops.mkldnn._reorder_linear_weight)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", pack)
    decoder = Sampler(model, STOP_TOKEN_IDS).get_decoder(100)
    packed_count = sum(isinstance(module, PrepackedLinear) for module in decoder.model.modules())
    assert pack.call_count == packed_count + 1 > 1  # The fast-path check packs one more.
    assert type(model.lm_head) is torch.nn.Linear


def test_sampler_logs_and_survives_a_missing_onednn_operator(monkeypatch):
    model, fallbacks = make_wide_model(), []
    expected = sample_rollouts(model)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", None, raising=False)
    monkeypatch.setattr(fast_paths, "log_fallback", lambda name, cause: fallbacks.append(name))
    assert_same_rollouts(sample_rollouts(model), expected)
    assert set(fallbacks) == {"prepacked weights"}


def test_sampler_follows_in_place_weight_updates():
    model = make_wide_model()
    sampler = Sampler(model, STOP_TOKEN_IDS)
    list(sampler.stream(REQUESTS))
    model.lm_head.weight.data.mul_(5)
    assert_same_rollouts(index_rollouts(sampler.stream(REQUESTS)), sample_rollouts(model))


def test_distribution_ignores_the_generation_config():
    model = make_toy_model(initializer_range=0.1)
    model.generation_config.update(top_k=1, top_p=0.1, do_sample=True, repetition_penalty=5.0)
    rollouts = Sampler(model, set(), 0.8).stream([SamplingRequest([1, 2], list(range(12_000)), 1)])
    counts = Counter(rollout.tokens[0] for rollout in rollouts)
    expected = (compute_plain_logits(model, [1, 2], [0])[0].double() / 0.8).softmax(-1).detach() * 12_000
    assert len(counts) > 250 and chisquare([counts[token] for token in range(257)], expected).pvalue > 0.01


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.95])
def test_nucleus_equals_that_of_a_sort(top_p):
    probs = torch.randn(30, generator=torch.Generator().manual_seed(0)).softmax(-1)
    ranked, order = probs.double().sort(descending=True)
    nucleus = order[ranked.cumsum(0) - ranked < top_p]
    streams = [UniformStream(seed) for seed in range(20_000)]
    counts = sample_top_p(probs.expand(20_000, -1), streams, top_p).bincount(minlength=30)
    assert counts[nucleus].sum() == 20_000
    torch.testing.assert_close(counts[nucleus] / 20_000, probs[nucleus] / probs[nucleus].sum(), atol=0.01, rtol=0)


def test_stop_token_ends_a_response_and_stays_in_it():
    model = make_toy_model(eos_token_id=[0, 7], pad_token_id=0)
    model.generation_config.eos_token_id = 9
    sampler = Sampler(model, get_stop_token_ids(model, make_toy_tokenizer()))
    rollouts = list(sampler.stream([SamplingRequest([1], list(range(60)), 150)]))
    assert {r.tokens[-1] for r in rollouts if r.finished} == {0, 7, 9}
    assert not any({0, 7, 9} & set(r.tokens[:-1]) for r in rollouts)
    assert all(len(r.certainty) == len(r.tokens) and (r.finished or len(r.tokens) == 150) for r in rollouts)


def test_non_finite_logits_raise():
    model = make_toy_model()
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(SifError, match="not finite"):
        sample_rollouts(model)


@pytest.mark.slow
def test_real_float32_model_is_within_a_thousandth_of_float64():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, prompt = load_model(name, "cpu", torch.float32), load_tokenizer(name).encode("A prime number is")
    assert select_decoder(model, 8192) is PagedDecoder
    exact = clone_with_shared_parameters(model, torch.Tensor.double)
    for rollout in Sampler(model, set()).stream([SamplingRequest(prompt, [0, 1], 12)]):
        with torch.no_grad():
            expected = token_self_certainty(compute_plain_logits(exact, prompt, rollout.tokens))
        torch.testing.assert_close(rollout.certainty.double(), expected, atol=1e-3, rtol=0)
