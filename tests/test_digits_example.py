import numpy as np

from tests.mpi.launch import ROOT, run_python


def test_one_two_and_three_ranks_learn_the_same_weights(tmp_path):
    weights = {}
    for ranks in (1, 2, 3):
        output = run_python(ranks, ROOT / "examples" / "data_parallel_digits.py", tmp_path / f"{ranks}.npz").stdout
        assert float(output.split()[-1]) > 0.9, output
        with np.load(tmp_path / f"{ranks}.npz") as saved:
            weights[ranks] = np.concatenate([saved[name].ravel() for name in saved])
    assert weights[1].dtype == np.float32
    for ranks in (2, 3):
        np.testing.assert_allclose(weights[ranks], weights[1], rtol=0, atol=1e-5)
