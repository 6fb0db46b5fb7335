"""The example, on the real model. It holds the servers' logits to transformers' itself, and fails if they differ."""

from tests.mpi.launch import ROOT, run_python


def test_the_servers_compute_the_next_token_after_each_push():
    done = run_python(5, ROOT / "examples" / "trainer_to_inference.py", timeout=230, env={"OMP_NUM_THREADS": "1"})
    first, second = done.stdout.splitlines()
    assert first.startswith("step 0: pushed 538 MB") and "next token ' Paris'" in first
    assert second.startswith("step 1: pushed 538 MB")
