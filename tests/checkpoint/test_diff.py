import json

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import LayoutError, checkpoint
from layoutmath.cli import main
from tests.checkpoint import small_models

DTYPES = st.sampled_from(["float64", "float32", "bfloat16", "float8_e5m2", "int32", "complex64"])


def saved(first, second):
    checkpoint.save("a", first, overwrite=True)
    checkpoint.save("b", second, overwrite=True)
    return "a", "b"


@settings(max_examples=25)
@given(DTYPES, DTYPES, st.sampled_from([0, 1]), st.sampled_from([0, 0.4]), st.integers(0, 100))
def test_the_elements_beyond_the_tolerance_are_those_of_numpys_isclose(first, second, atol, rtol, seed):
    a, b = np.random.default_rng(seed).integers(-4, 5, (2, 6, 8))
    saved({"empty": a[:0], "w": a.astype(first)}, {"empty": b[:0], "w": b.astype(second)})
    checkpoint.reshard("b", "cut", dst={"w": lm.Layout(lm.Mesh({"tp": 2}), (None, "tp"))}, overwrite=True)
    [found] = checkpoint.diff("a", "cut", atol=atol, rtol=rtol, memory=1000)
    errors = np.where(np.isclose(a, b, atol=atol, rtol=rtol), 0, abs(a - b))
    assert found[2:] == (np.count_nonzero(errors), errors.max(), np.unravel_index(errors.argmax(), a.shape))


def test_special_values_and_large_integers():
    first = {"same": np.array([np.nan, np.inf, 0.0]), "nan": np.array([np.nan, np.inf]), "ids": np.array([2**60])}
    second = {"same": np.array([-np.nan, np.inf, -0.0]), "nan": np.array([1, -np.inf]), "ids": np.array([2**60 + 1])}
    assert [row[:1] + row[2:4] for row in checkpoint.diff(*saved(first, second))] == [("ids", 1, 1), ("nan", 2, np.inf)]
    assert [row.name for row in checkpoint.diff("a", "b", rtol=1e300)] == ["nan"]


def test_the_command_lists_everything_and_its_status_tells_a_difference_from_a_failure(capsys):
    first = {"model.model.w": np.zeros(2), "model.lm_head.w": np.array([np.nan]), "cut": np.zeros(2), "step": 1}
    saved(first, {"model.model.w": np.zeros(2), "model.lm_head.w": np.ones(1), "cut": np.zeros(3), "step": 2, "x": 0})
    assert main(["diff", "a", "b"]) == 1
    assert [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()] == [
        ["cut", "float64 (2,) in the first, but float64 (3,) in the second"],
        ["model.lm_head.w", "1 of 1 elements, by up to inf, at [0]"],
        ["step", "1 in the first, but 2 in the second"],
        ["x", "only in the second"],
        ["4", "differences"],
    ]
    assert main(["diff", "a", "b", "--only", "weights", "--json"]) == 1
    [row] = json.loads(capsys.readouterr().out)["mismatches"]
    assert (row["name"], row["max_error"], row["position"]) == ("lm_head.w", "inf", [0])
    assert [main(["diff", "a", other]) for other in ("a", "absent")] == [0, 2]


def test_a_tolerance_must_be_one():
    with pytest.raises(LayoutError, match="atol is nan"):
        checkpoint.diff("a", "b", atol=np.nan)


@pytest.mark.parametrize("format", ["dcp", "megatron"])
def test_a_run_is_compared_with_its_export_under_other_names_and_without_its_tied_head(format):
    config = small_models.configuration(tie_word_embeddings=True)
    weights = small_models.weights_of(config)
    checkpoint.reshard(small_models.save("model", config, weights), "run", format=format)
    assert checkpoint.diff("run", "model", only="weights") == []
    weights["model.norm.weight"][3] += 1
    [found] = checkpoint.diff(small_models.save("changed", config, weights), "run", only="weights")
    assert (found.name, found.position) == ("model.norm.weight", (3,))


@pytest.mark.parametrize(("is_tied", "how"), [(True, "88 of 88 elements"), (False, "only in the first")])
def test_a_head_of_its_own_is_a_difference(is_tied, how):
    config = small_models.configuration()
    weights = small_models.weights_of(config)
    small_models.save("run", config, weights)
    del weights["lm_head.weight"]
    small_models.save("export", config | {"tie_word_embeddings": is_tied}, weights)
    [found] = checkpoint.diff("run", "export", only="weights")
    assert (found.name, found.how[: len(how)]) == ("lm_head.weight", how)
