import logging
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# A shell starts a background job with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The caller's own evaluation settings must reach no test, in this process or in a subprocess.
for variable in ("MODEL", "OUT_DIR", "SHARD", "K", "OPENAI_BASE_URL", "OPENAI_API_KEY"):
    os.environ.pop(variable, None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_log_level():
    """A documented example may silence the logger, and later tests read its messages."""
    logging.getLogger("sif_nb").setLevel(logging.INFO)


@pytest.fixture(scope="session")
def shared():
    """The directory of public test data beside the checkout. Without it a test skips, except in CI."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{directory} is absent")
    return directory
