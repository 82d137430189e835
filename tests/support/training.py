"""Fixtures and helpers for the tests of training runs."""

import pytest

from sif_nb.model.sampler import Sampler
from sif_nb.model.toy import make_toy_tokenizer
from sif_nb.train import loop
from sif_nb.train.trainer import Trainer
from support.toys import run_training

QUESTIONS = [{"question": f"What is {n} + 0?", "answer": str(n)} for n in range(3)]


def skip_dashboard(monkeypatch):
    """Skip the dashboard, which takes longer than a toy run."""
    monkeypatch.setattr(loop, "write_page", lambda directory, running=False: directory)


@pytest.fixture
def no_dashboard(monkeypatch):
    skip_dashboard(monkeypatch)


@pytest.fixture
def sampled_prompts(monkeypatch):
    """The text of every prompt that is sent to the sampler."""
    texts, stream, tokenizer = [], Sampler.stream, make_toy_tokenizer()

    def record_stream(self, requests, on_tokens=None):
        texts.extend(tokenizer.decode(request.prompt) for request in requests)
        return stream(self, requests, on_tokens)

    monkeypatch.setattr(Sampler, "stream", record_stream)
    return texts


def run_interrupted(out, *arguments, start=run_training, **changes):
    """Take two steps of a run and save a checkpoint, then crash."""
    step = Trainer.step
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self, number: step(self, number) if number < 3 else 1 / 0)
        start(out, *arguments, save_every=2, **changes)


def read_weights(run):
    return (run.model / "model.safetensors").read_bytes()
