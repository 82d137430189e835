"""Prompts from published chat templates, which trl ships, and the identity of a model."""

import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from sif_nb.data.protocol import SamplingConfig
from sif_nb.evaluate.local_backend import encode_task_prompt, resolve_default_effort
from sif_nb.model.chat import decode_response, encode_prompt, find_end_of_turn_ids
from sif_nb.model.identity import identify_model, list_identity_differences
from sif_nb.model.toy import make_toy_model, make_toy_tokenizer
from sif_nb.train.config import TrainConfig
from sif_nb.train.prompts import Prompt
from sif_nb.train.rollouts import encode_prompts

END_TOKENS = ["<|im_end|>", "<|eot_id|>", "<|return|>", "<|end|>", "<end_of_turn>", "<turn|>", "</s>"]


def make_tokenizer(template_name):
    """Return a toy tokenizer with the published template `template_name`."""
    spec = find_spec("trl")
    path = spec and Path(spec.origin).with_name("chat_templates") / f"{template_name}.jinja"
    if not (path and path.exists()):
        pytest.skip(f"needs trl's copy of the chat template {template_name}")
    tokenizer = make_toy_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": END_TOKENS})
    tokenizer.chat_template = path.read_text()
    return tokenizer


@pytest.mark.parametrize(
    ("template_name", "expected"),
    [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26"), ("smollm3", "26 July 2024")],
)
def test_date_is_fixed_and_nothing_else_changes(template_name, expected):
    tokenizer = make_tokenizer(template_name)
    assert expected in tokenizer.decode(encode_prompt(tokenizer, "Hi"))
    messages = [{"role": "user", "content": "Hi"}]
    plain_tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encode_prompt(tokenizer, "Hi", date=datetime.date.today().isoformat()) == plain_tokens


def test_date_is_fixed_for_a_computed_format_and_leading_whitespace_is_kept():
    tokenizer = make_toy_tokenizer()
    tokenizer.chat_template = "\n {% set layout = '%A %-m/' ~ '%y' %} {{ strftime_now(layout) }}"
    assert tokenizer.decode(encode_prompt(tokenizer, "Hi")) == "\n Friday 7/24"


@pytest.mark.parametrize(
    ("template_name", "expected"),
    [
        ("qwen3", "<|im_end|>"),
        ("qwen2_5_base", "<|im_end|>"),
        ("llama3_2", "<|eot_id|>"),
        ("gptoss", "<|return|>"),  # Its <|end|> closes the analysis channel, and must not stop the response.
        ("gemma3", "<end_of_turn>"),
        ("gemma4", "<turn|>"),
        ("phi3", "<|end|>"),
    ],
)
def test_end_of_turn_token_is_found(template_name, expected):
    tokenizer = make_tokenizer(template_name)
    assert find_end_of_turn_ids(tokenizer) == {tokenizer.convert_tokens_to_ids(expected)}


@pytest.mark.parametrize(
    ("template_name", "options", "opening"),
    [
        ("deepseek_r1_distill", {}, "<think>"),
        ("qwen3", {}, ""),
        ("qwen3", {"enable_thinking": False}, ""),
        ("qwen3_5_think", {}, "<think>"),
        ("qwen3_5_think", {"enable_thinking": False}, ""),
        ("gemma4", {}, ""),
        ("llama3_2", {}, ""),
    ],
)
def test_open_reasoning_tag_is_restored(template_name, options, opening):
    tokenizer = make_tokenizer(template_name)
    prompt_tokens = encode_prompt(tokenizer, "Hi", options=options)
    assert prompt_tokens.count(tokenizer.bos_token_id) <= 1
    assert decode_response(tokenizer, prompt_tokens, tokenizer.encode("Hmm"), False)["text"] == opening + "Hmm"


@pytest.mark.parametrize(
    ("template_name", "expected"), [("gptoss", "medium"), ("qwen3", "medium"), ("mistral_medium_3_5", None)]
)
def test_default_effort_is_kept_where_it_is_accepted(template_name, expected):
    assert resolve_default_effort(make_tokenizer(template_name), SamplingConfig()).reasoning_effort == expected


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gemma3_text", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_identity_is_equal_for_stored_and_loaded_models(tmp_path, family, is_tied):
    model, tokenizer = make_toy_model(family, tie_word_embeddings=is_tied), make_toy_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for identity in (identify_model(model, tokenizer), identify_model(AutoModelForCausalLM.from_pretrained(tmp_path))):
        assert list_identity_differences(identify_model(tmp_path), identity) == []


def test_identity_changes_when_layers_are_swapped():
    model, tokenizer = make_toy_model(), make_toy_tokenizer()
    identity = identify_model(model, tokenizer)
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]
    assert list_identity_differences(identity, identify_model(model, tokenizer)) == ["the weights changed"]


SYSTEM_PROMPT = Prompt([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], "line 1")


@pytest.mark.parametrize("template_name", ["qwen2_5", "qwen3", "llama3_2"])
@pytest.mark.parametrize("system", ["", "Be careful."])
def test_training_and_evaluation_encode_a_system_message_alike(template_name, system):
    tokenizer = make_tokenizer(template_name)
    expected = encode_task_prompt(tokenizer, "Hi", SamplingConfig().override(system=system))
    encoded = encode_prompts([Prompt("Hi", "line 1"), SYSTEM_PROMPT], tokenizer, TrainConfig(system=system))
    assert [prompt.tokens for prompt in encoded] == [expected, expected]


def test_released_run_keeps_its_empty_system_message():
    tokenizer = make_tokenizer("qwen3")
    [prompt] = encode_prompts([SYSTEM_PROMPT], tokenizer, TrainConfig(system=""), version=1)
    assert tokenizer.decode(prompt.tokens).startswith("<|im_start|>system\n<|im_end|>\n<|im_start|>user\nHi")
