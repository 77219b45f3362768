"""The portable Triton kernels compile for other cards, and fit their shared memory. None is run."""

import json
import os
import subprocess
import sys

import pytest

from nibbleflow.kernels.portability import SWITCH

pytest.importorskip("triton")
SHARED_KILOBYTES = {80: 163, 86: 99, 100: 227, 120: 99}  # the most for one thread block


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KILOBYTES)
def test_they_fit(capability):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_card", str(capability)],
        env=os.environ | {SWITCH: "1", "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout)
    assert len(needs) > 20
    assert {name: size for name, size in needs.items() if size > 1024 * SHARED_KILOBYTES[capability]} == {}
