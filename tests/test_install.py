"""The package away from its checkout: installed by each route, and inside a Jupyter kernel."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from sif_nb.model.toy import make_toy_model, make_toy_tokenizer

ROOT = Path(__file__).resolve().parents[1]
PACKAGED = ["settings.ini", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]


def run_checked(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=variables | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def install_targets(tmp_path_factory):
    """What to give pip for each route, made from a copy of the tree."""
    tree, dist = tmp_path_factory.mktemp("tree"), tmp_path_factory.mktemp("dist")
    shutil.copytree(ROOT / "sif_nb", tree / "sif_nb", ignore=shutil.ignore_patterns("__pycache__"))
    for name in PACKAGED:
        shutil.copy(ROOT / name, tree)
    run_checked("git", "init", cwd=tree)
    run_checked("git", "add", ".", cwd=tree)
    run_checked(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Copy", cwd=tree
    )
    run_checked(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, cwd=tree)
    return {"wheel": next(dist.glob("*.whl")), "sdist": next(dist.glob("*.tar.gz")), "git": f"git+{tree.as_uri()}"}


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_installed_package_validates_and_runs_the_demo(install_targets, route, tmp_path):
    """The new environment shares the requirements of this one, so that no network is needed."""
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    packages = Path(
        run_checked(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path).strip()
    )
    (packages / "requirements.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run_checked(python, "-m", "pip", "install", *offline, install_targets[route], cwd=tmp_path)

    run_checked(environment / "bin/sif", "validate", cwd=tmp_path)
    make_toy_model().save_pretrained(tmp_path / "toy")
    make_toy_tokenizer().save_pretrained(tmp_path / "toy")
    script = "import sif_nb.demo as module; module.run_demo('out', 'cpu', 'toy'); print(module.__file__)"
    assert Path(run_checked(python, "-c", script, cwd=tmp_path).splitlines()[-1]).is_relative_to(packages)
    for name in ("model/config.json", "group.png", "index.html", "report.html"):
        assert (tmp_path / "out" / name).stat().st_size


TRAINING = """
import asyncio
from sif_nb.model.toy import make_toy_model, make_toy_tokenizer
from sif_nb.train import TrainConfig, train

assert asyncio.get_running_loop()
short = dict(max_tokens=16, num_windows=2, window=4, stride=2, prompts_per_step=2)
train(make_toy_model(), ["Why?", "How?"], TrainConfig(out="run", steps=2, device="cpu", **short), make_toy_tokenizer())
"""
GRADING = r"""
from sif_nb.evaluate.grader import Grader

double = {"kind": "stdin", "tests": [{"input": "4", "output": "8"}]}
root = {"kind": "math", "answer": r"2\sqrt{3}"}
with Grader(workers=1) as grader:
    futures = [grader.submit(double, f"```python\nprint(int(input()) * {n})\n```") for n in (2, 3)]
    futures += [grader.submit(root, rf"\boxed{{\sqrt{{{n}}}}}") for n in (12, 13)]
    verdicts = " ".join(future.result().verdict for future in futures)
"""


@pytest.mark.slow
def test_training_and_grading_work_inside_a_jupyter_kernel(tmp_path):
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(cwd=str(tmp_path), env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        for cell, expressions in [(TRAINING, {}), (GRADING, {"verdicts": "verdicts"})]:
            reply = client.execute_interactive(cell, user_expressions=expressions, timeout=600)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["user_expressions"]["verdicts"]["data"]["text/plain"] == "'correct wrong correct wrong'"
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2
    assert (tmp_path / "run/model/config.json").exists()
