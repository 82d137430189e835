"""The dashboard, the overlaid curves and the warnings of collapse."""

import json
import random
from html.parser import HTMLParser

import pytest

from sif_nb.errors import SifError
from sif_nb.train.group_records import GroupRecord, ResponseRecord, save_group
from sif_nb.train.health import detect_collapse
from sif_nb.train.watch import load_groups, plot_run, write_page
from sif_nb.utils.files import write_json

MARKUP_TEXT = '</pre><script>alert(1)</script>{{ 7 * 7 }} $\\x{$ \x1b[2J"'


def make_row(step, **changes):
    counts = {"step": step, "responses": 8, "eligible": 4, "selected": 0, "cut_off": 1, "updated": False}
    return counts | {"length": 700, "repetition": 0.1, "certainty": 14, "kl": None, "grad_norm": None} | changes


def write_run(directory, rows, reward="sif"):
    config = {"steps": 2, "reward": reward, "num_windows": 2, "window": 1, "stride": 1, "min_votes": None}
    write_json(
        directory / "config.json", {"model": MARKUP_TEXT, "config": config | {"system": MARKUP_TEXT}, "versions": {}}
    )
    (directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def make_noisy_rows(seed, length=lambda step: 700, repeated=lambda step: 0.15):
    noise = random.Random(seed).lognormvariate
    return [
        make_row(step, length=length(step) * noise(0, 0.2), repetition=min(repeated(step) * noise(0, 0.25), 1))
        for step in range(1, 81)
    ]


def find_warned_steps(rows, word=""):
    return [n for n in range(len(rows) + 1) if any(word in warning for warning in detect_collapse(rows[:n]))]


def test_noise_alone_seldom_warns():
    assert sum(bool(find_warned_steps(make_noisy_rows(seed))) for seed in range(200)) <= 2


@pytest.mark.parametrize("start", [4, 30])
def test_collapse_is_reported_from_its_third_step(start):
    shrinking = make_noisy_rows(0, length=lambda step: 700 if step < start else 100)
    looping = make_noisy_rows(0, repeated=lambda step: 0.15 if step < start else 0.9)
    assert (
        find_warned_steps(shrinking, "length") == find_warned_steps(looping, "repetition") == list(range(start + 2, 81))
    )


def test_slow_decline_is_measured_against_the_baseline():
    assert 80 in find_warned_steps(make_noisy_rows(0, length=lambda step: 700 * 0.98**step), "length")


@pytest.mark.parametrize("reward, has_votes", [("sif", True), ("random", True), ("intuitor", False)])
def test_model_text_stays_text_and_only_voting_rewards_show_votes(tmp_path, reward, has_votes):
    write_run(tmp_path, [make_row(1), make_row(2)], reward)
    group = GroupRecord(
        MARKUP_TEXT,
        [ResponseRecord([MARKUP_TEXT, "\ud83d"], [c, 0.1], True, 0.0, 0.0, False, False) for c in (1.0, 2.0)],
    )
    save_group(tmp_path, 2, group)
    page = ParsedPage(write_page(tmp_path, running=False))
    assert "script" not in page.tags and "\x1b" not in page.text and "Finished" in page.text
    assert page.text.count(MARKUP_TEXT.replace("\x1b", "\\x1b")) == 6  # title, heading, setting, prompt, two responses
    assert page.tags.count("img") == 8 + has_votes  # One plot for each metric in the rows.
    assert load_groups(tmp_path) == {2: group}


def test_running_page_shows_the_latest_step(tmp_path):
    write_run(tmp_path, [])
    page = write_page(tmp_path, running=True)
    assert "step 0 of 2" in ParsedPage(page).text
    write_run(tmp_path, [make_row(1)])
    assert "step 1 of 2" in ParsedPage(write_page(tmp_path, running=True)).text


def test_missing_empty_or_damaged_run_is_explained(tmp_path):
    with pytest.raises(SifError, match="holds no training run"):
        plot_run(tmp_path)
    write_run(tmp_path, [])
    with pytest.raises(SifError, match="not finished a step"):
        plot_run(tmp_path)
    (tmp_path / "metrics.jsonl").write_text(json.dumps(make_row(1)) + "\n{oops\n")
    with pytest.raises(SifError, match="line 2 is not JSON"):
        plot_run(tmp_path)


def test_plot_run_overlays_methods_and_seeds(tmp_path):
    for name, lengths in {"a": [100, 200, 300], "b1": [400, 500, 600], "b2": [600, 900]}.items():
        rows = [make_row(step, length=n, accuracy=n / 1000) for step, n in enumerate(lengths, 1)]
        write_run(tmp_path / name, rows)
    labels = ["$x^$ & _one", "_two"]
    runs = dict(zip(labels, [tmp_path / "a", [tmp_path / "b1", tmp_path / "b2"]], strict=True))
    figure = plot_run(runs, out=tmp_path / "curves.pdf", metrics=["length", "accuracy"])
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[100, 200, 300], [500, 700]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == labels
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert len(plot_run([tmp_path / "a", tmp_path / "b1"], metrics=["length"]).axes[0].lines) == 2
    with pytest.raises(SifError, match="metrics has 'lenght'"):
        plot_run(runs, metrics=["lenght"])
