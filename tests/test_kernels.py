"""Paged attention and the sampling kernel against plain PyTorch: on a GPU if there is one, else in the interpreter."""

import pytest
import torch
from support.sampling import assert_same_rollouts, index_rollouts, sample_rollouts, set_block_size

from sif_nb.model.attention import AttentionLayer
from sif_nb.model.decoders import PlainDecoder, probe_decoder
from sif_nb.model.output_head import OutputHead, fuse_head
from sif_nb.model.paged_attention import CacheIndices, LayerCache, compute_paged_attention
from sif_nb.model.sampler import Sampler, SamplingRequest
from sif_nb.model.token_sampling import UniformStream, sample_from_logits
from sif_nb.model.toy import make_toy_model

pytest.importorskip("triton")

from sif_nb.model import cuda_graphs, fused_head
from sif_nb.model.attention_kernel import enable_triton_interpreter, run_attention_kernels
from sif_nb.model.sampling_kernel import run_sampling_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="too large, or bf16, for the interpreter")


@pytest.fixture(autouse=True)
def use_interpreter():
    torch.manual_seed(0)
    if DEVICE == "cpu":
        enable_triton_interpreter()


def attend_in_float64(query, keys, values, layer):
    """The attention of one `query` [heads, d] to all its `keys` and `values` [length, KV heads, d]."""
    keys, values = (
        x[-(layer.window or len(x)) :].repeat_interleave(len(query) // x.shape[1], 1) for x in (keys, values)
    )
    scores = torch.einsum("hd,thd->ht", query.double(), keys.double()) * layer.scale
    scores = layer.softcap * (scores / layer.softcap).tanh() if layer.softcap else scores
    total = scores.exp().sum(1) + (0 if layer.sinks is None else layer.sinks.exp())
    return torch.einsum("ht,thd->hd", scores.exp() / total[:, None], values.double())


def attend_with_kernels(new, cache, tables, positions, layer):
    addresses = torch.tensor([cache.keys.data_ptr(), cache.values.data_ptr()], device=DEVICE)
    return run_attention_kernels(new, addresses, tables, positions, layer, 64)


def attend_with_pytorch(new, cache, tables, positions, layer):
    cache.write(tables[range(len(tables)), positions // 64], positions % 64, *new[1:])
    transposed = LayerCache(cache.keys.mT.contiguous().mT, cache.values)
    indices = CacheIndices(transposed, tables, positions, new[0].shape[1], layer.window)
    return compute_paged_attention(new[0], transposed, indices, layer)


@pytest.mark.parametrize("attend", [attend_with_kernels, attend_with_pytorch])
@pytest.mark.parametrize(
    ("lengths", "shape", "variation", "dtype"),
    [
        ([0, 63, 64, 65], (2, 1, 16), {}, torch.float32),
        ([4200], (6, 2, 24), {}, torch.float32),
        ([700, 5], (1, 1, 128), {"window": 130, "softcap": 2.0, "sinks": True}, torch.float32),
        pytest.param([16383, 16384, 1, 128], (16, 8, 128), {}, torch.bfloat16, marks=needs_gpu),
        pytest.param(range(0, 3000, 10), (16, 8, 128), {}, torch.bfloat16, marks=needs_gpu),
        pytest.param([2000, 70], (8, 1, 512), {"window": 512}, torch.bfloat16, marks=needs_gpu),
        pytest.param([2000, 70], (64, 2, 64), {"window": 128, "sinks": True}, torch.bfloat16, marks=needs_gpu),
    ],
)
def test_paged_attention_equals_float64(attend, lengths, shape, variation, dtype):
    (head_count, kv_head_count, head_size), width = shape, max(lengths) // 64 + 1
    sinks = torch.randn(head_count, device=DEVICE) if "sinks" in variation else None
    layer = AttentionLayer(0, 2 * head_size**-0.5, **variation | {"sinks": sinks})
    with torch.device(DEVICE):
        tables = torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width)
        queries = torch.randn(len(lengths), head_count, head_size, dtype=dtype)
        contexts = [torch.randn(2, length + 1, kv_head_count, head_size, dtype=dtype) for length in lengths]
        memory = torch.full((2, 2, tables.numel(), kv_head_count, 64, head_size), torch.nan, dtype=dtype)
        cache, expected_cache = LayerCache(*memory[0]), LayerCache(*memory[1])
        for table, context in zip(tables, contexts, strict=True):
            times = torch.arange(context.shape[1])
            cache.write(table[times[:-1] // 64], times[:-1] % 64, *context[:, :-1])
            expected_cache.write(table[times // 64], times % 64, *context)

    new = (queries, *torch.stack([context[:, -1] for context in contexts], 1))
    outputs = attend(new, cache, tables, torch.tensor(lengths, device=DEVICE), layer)
    expected = torch.stack(
        [attend_in_float64(q, *context, layer) for q, context in zip(queries, contexts, strict=True)]
    )
    errors = (outputs - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
    assert errors.max() < (1e-5 if dtype == torch.float32 else 0.02)
    torch.testing.assert_close(memory[0], memory[1], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 0.95), (1.3, 1e-6), (0.0, 0.5)])
@pytest.mark.parametrize(
    ("row_count", "vocab_size", "dtype"),
    [(4, 257, torch.float32), (1, 9000, torch.float16), pytest.param(512, 151936, torch.bfloat16, marks=needs_gpu)],
)
def test_sampling_kernel_equals_pytorch(row_count, vocab_size, dtype, temperature, top_p):
    logits = (3 * torch.randn(row_count, vocab_size, device=DEVICE) + 5).to(dtype)
    streams = [UniformStream(seed) for seed in range(row_count)]
    uniforms = torch.tensor([stream.peek(128).tolist() for stream in streams], dtype=torch.float64, device=DEVICE)
    cursors = torch.zeros(row_count, dtype=torch.int64, device=DEVICE)
    results = run_sampling_kernel(logits, uniforms, cursors, temperature, top_p)
    tokens, statistics = sample_from_logits(logits, streams, temperature, top_p)
    is_same = results[:, 0] == tokens
    assert is_same.sum() >= row_count - row_count // 200  # A rounding error can move a draw to the next token.
    torch.testing.assert_close(results[is_same, 2:], statistics[is_same], atol=1e-4, rtol=0)
    for row in is_same.nonzero()[:, 0]:
        assert uniforms[row, cursors[row]] == streams[row].take(1)[0]


def make_small_model():
    return make_toy_model("qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1).to(DEVICE)


def test_graph_decoder_equals_plain_forward_across_blocks_and_preemption():
    model, requests = make_small_model(), [SamplingRequest(list(range(30, 58)), [0, 1], 7)]
    decoder_class = type("ShortDecoder", (set_block_size(cuda_graphs.GraphDecoder, 16),), {"step_count": 3})
    actual = sample_rollouts(model, requests, set(), top_p=0.8, decoder_class=decoder_class, max_cache_tokens=64)
    assert_same_rollouts(actual, sample_rollouts(model, requests, set(), top_p=0.8, decoder_class=PlainDecoder))


def test_graph_decoder_discards_tokens_past_its_random_numbers(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "UNIFORM_COUNT", 6)
    model, requests = make_small_model(), [SamplingRequest([1, 2], [0], 4)]
    actual = sample_rollouts(model, requests, set(), decoder_class=cuda_graphs.GraphDecoder)
    assert_same_rollouts(actual, sample_rollouts(model, requests, set(), decoder_class=PlainDecoder))


def test_graph_decoder_follows_changes_to_the_parameters():
    model, requests = make_small_model(), [SamplingRequest([1, 2], [0], 2)]
    sampler = Sampler(model, set(), decoder_class=cuda_graphs.GraphDecoder)
    assert sampler.get_decoder(4).merged_layers
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    expected = sample_rollouts(model, requests, set(), decoder_class=PlainDecoder)
    assert_same_rollouts(index_rollouts(sampler.stream(requests)), expected)


def test_graph_decoder_passes_the_probe():
    actual, expected = (probe_decoder(cls, make_small_model()) for cls in (cuda_graphs.GraphDecoder, PlainDecoder))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("gradient_scale", [1, 0.5])
def test_fused_head_is_rejected_if_its_backward_kernel_is_wrong(monkeypatch, gradient_scale):
    launch = fused_head.launch_head_kernel

    def launch_scaled(hidden, weight, targets, scale, saved=None):
        return launch(hidden, weight, targets, scale, None if saved is None else gradient_scale * saved)

    monkeypatch.setattr(fused_head, "launch_head_kernel", launch_scaled)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    with torch.no_grad():
        head = fuse_head(OutputHead(), torch.nn.Linear(64, 300, bias=False, device=DEVICE))
    assert head.fused == (gradient_scale == 1)
