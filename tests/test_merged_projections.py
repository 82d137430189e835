"""Merged projections compute what the separate layers do."""

import pytest
import torch
from support.toys import FAMILIES, make_model

from sif_nb.model.attention import attach_attention_hook, compile_layers, explain_unsupported_attention
from sif_nb.model.merged_projections import merge_parallel_linears
from sif_nb.model.packing import pack_sequences

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_merged_family_has_the_same_logits(family):
    model = make_model(family).eval()
    if cause := explain_unsupported_attention(model, 100):
        pytest.skip(cause)
    clone, tokens = attach_attention_hook(model), [3, 1, 4, 1, 5]
    merged_layers = merge_parallel_linears(clone, max_bytes=1e9)
    assert merged_layers or family in ("gpt2", "phi3")  # Their checkpoints are merged already.
    torch.testing.assert_close(clone(**pack_sequences([tokens], CPU)).logits, model(torch.tensor([tokens])).logits)
    assert not any(layer.outputs for layer in merged_layers)


@torch.inference_mode()
def test_merged_layers_share_their_compiled_graphs():
    graphs, graph_counts = [], []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for tokens in ([3, 1, 4, 1, 5], [2, 7, 1]):
        model = make_model("qwen2").eval()
        clone = attach_attention_hook(model)
        merge_parallel_linears(clone, max_bytes=1e9)
        compile_layers(clone)
        with torch.compiler.set_stance(force_backend=record_graph):
            logits = clone(**pack_sequences([tokens], CPU)).logits
        torch.testing.assert_close(logits, model(torch.tensor([tokens])).logits)
        graph_counts.append(len(graphs))
    assert graph_counts[0] == graph_counts[1]
    assert sum(node.target is torch.nn.functional.linear for graph in graphs for node in graph.graph.nodes) == 4
