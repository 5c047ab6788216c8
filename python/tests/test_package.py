"""The command, and the examples in the manual."""

import re
import sys

import pytest
from harness import CROSSREP, ROOT, output_of


def test_the_readmes_example_runs_under_launch():
    readme = (ROOT / "README.md").read_text()
    example = re.search(r"```python\n(import crossrep\n.*?)```", readme, re.DOTALL)[1]
    lines = output_of([CROSSREP, "launch", "-n4", "--", sys.executable, "-c", example]).splitlines()
    assert sorted(lines) == [f"[{rank}] [6. 4.]" for rank in range(4)]


def test_jitted_gradients_are_averaged():
    output = output_of([CROSSREP, "launch", "-n2", "--", sys.executable, ROOT / "examples/jax/all_reduce.py"])
    assert output.count("slope [ 1. -2.  3.], offset 0.500") == 2


def test_the_command_can_start_itself():
    assert '"op":"broadcast"' in output_of(
        [CROSSREP, "bench", "broadcast", "--ranks=2", "--transport=shm", "--bytes=16", "--json"]
    )


@pytest.mark.parametrize(
    ("first", "absent"), [("torch", "crossrep"), ("crossrep", "torch"), ("crossrep.torch", "jax")]
)
def test_an_import_pulls_in_no_more_than_it_needs(first, absent):
    backends = "import torch.distributed as d; print(d.Backend.backend_list.count('crossrep'))"
    assert (
        output_of(
            [sys.executable, "-c", f"import sys, {first}; assert {absent!r} not in sys.modules; {backends}"]
        )
        == "1\n"
    )
