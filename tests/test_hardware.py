import resource
import subprocess
import sys

import pytest
import torch

from litpost.graders import Grader
from litpost.hardware import quick_fp32_products
from tests.support import fit, grpo, prompts

RESERVES = """
import psutil, subprocess
from litpost.hardware import keep_freed_memory
before = psutil.Process().memory_info()
keep_freed_memory(), keep_freed_memory()
after = psutil.Process().memory_info()
subprocess.run("true", check=True, preexec_fn=int)  # A real fork.
print((after.vms - before.vms) / psutil.virtual_memory().total, after.rss - before.rss)
"""


@pytest.mark.parametrize(("limit", "most"), [(resource.RLIM_INFINITY, 0.51), (1 << 40, 0.01)])
def test_huge_pages_take_no_memory_and_no_addresses_under_a_limit(limit, most):
    found = subprocess.check_output(
        [sys.executable, "-c", RESERVES],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit)),
    )
    share, resident = map(float, found.split())
    assert share < most and resident < 16e6


def test_quick_products_are_fp32_and_leave_the_settings_alone():
    left, right = torch.randn(2, 3, 256, 64, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()
    with quick_fp32_products(left.device):
        found = left @ right.mT
    torch.testing.assert_close(found.double(), left.double() @ right.double().mT, atol=1e-4, rtol=0)
    assert (torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()) == before


def test_the_switch_is_left_alone_while_graders_run():
    def grader(completions):
        with quick_fp32_products(torch.device("cpu")):
            return [float(torch.backends.mkldnn.matmul.fp32_precision == "bf16")] * len(completions)

    class OnThisThread(Grader):
        keeps_own_deadline = True

        def __call__(self, completions, **_):
            return grader(completions)

    assert fit(grpo(graders=[OnThisThread(), grader]), prompts(1), 1).series("train/reward") == [0]
