import numpy as np
import pytest
from hypothesis import given, settings

import layoutmath as lm
from layoutmath.distributed.model_moves import pick, read_staging
from layoutmath.models import plan_model
from tests.models.cases import assert_same, random_model
from tests.strategies import generated

WORLD = 6
ROWS = lm.Layout(lm.Mesh({"tp": 2}), ("tp",))


def on(*ranks):
    return lm.Layout(lm.Mesh({"dp": len(ranks)}, ranks=ranks))


def places(row, side):
    """The C-order positions of an exported box in one of its shards."""
    return row[f"{side}_offset"] + np.tensordot(row[f"{side}_strides"], np.indices(row["shape"]), 1).ravel()


@settings(max_examples=settings.default.max_examples * 3 // 5)
@given(generated(random_model, world=WORLD))
def test_a_transport_of_ones_own_needs_only_the_exported_arrays(model):
    plan = plan_model(model.shapes, model.dtypes, model.src, model.dst, axes=model.axes)
    wires, crossed = {}, 0
    for rank in range(WORLD):
        shards = model.before(rank)
        for row in plan.sends(rank):
            data = shards[plan.names[row["tensor"]]].ravel()[places(row, "src")]
            wires.setdefault((rank, row["dst"]), []).append(data)
            crossed += data.nbytes * (row["dst"] != rank)
    for rank in range(WORLD):
        expected = model.after(rank)
        shards = {name: np.zeros(shard.shape, shard.dtype) for name, shard in expected.items()}
        for row in plan.receives(rank):
            data = wires[row["src"], rank].pop(0)
            assert data.size == row["size"]
            shards[plan.names[row["tensor"]]].flat[places(row, "dst")] = data
        assert_same(shards, expected)
    assert not any(wires.values())
    assert plan.moved_bytes == crossed


def sent(plan, ranks):
    return [int(plan.sends(rank)["size"].sum()) for rank in ranks]


def test_three_copies_send_eight_mebibytes_each():
    shapes = {f"t{i}": (size << 20,) for i, size in enumerate((2, 4, 2, 8, 2, 4, 2))}
    assert sent(plan_model(shapes, "uint8", on(0, 1, 2), on(3)), range(3)) == [8 << 20] * 3


@pytest.mark.parametrize(
    "src",
    [
        lm.Layout(lm.Mesh({"dp": 12})),
        lm.Layout(lm.Mesh({"dp": 6, "tp": 2}), ("tp",)),
        lm.Layout(lm.Mesh({"dp": 12}), (lm.Cut("dp", ways=3),)),
        lm.Layout(lm.Mesh({"tp": 12}), (lm.Cut("tp", unit=30, uneven="repeat"),)),
    ],
)
@pytest.mark.parametrize("receivers", [1, 2, 5])
def test_holders_of_copies_send_about_as_much(src, receivers):
    shapes = {f"t{i}": (60, 1 + i * 7 % 23) for i in range(120)}
    dst = lm.Layout(lm.Mesh({"tp": receivers}, ranks=range(12, 12 + receivers)), ("tp",))
    loads = sent(plan_model(shapes, "uint8", src, dst), range(12))
    assert max(loads) <= 1.1 * min(loads)


def test_a_few_tensors_among_many_copies_lie_apart():
    plan = plan_model(dict.fromkeys("abcd", (16,)), "uint8", on(*range(64)), on(*range(64, 72)))
    assert max(sent(plan, range(64))) == 16


def test_each_stage_of_the_target_draws_on_another_copy():
    shapes = dict.fromkeys("abc", (8,))
    plan = plan_model(shapes, "uint8", on(0, 1, 2), [{name: on(3 + i)} for i, name in enumerate(shapes)])
    assert sent(plan, range(3)) == [8, 8, 8]


def test_equal_tensors_share_a_plan_however_they_are_spelled():
    shapes = {"a": (4, 2), "b": [4, 2], "c": np.array([4, 2]), "d": (2, 2)}
    dtypes = {"a": "float32", "b": np.float32, "c": np.dtype("f4"), "d": "float32"}
    plan = plan_model(shapes, dtypes, {name: lm.Layout(lm.Mesh({"tp": 2}), ("tp",)) for name in shapes}, on(2))
    assert plan["a"] is plan["b"] is plan["c"] is not plan["d"]
    assert list(plan) == ["a", "b", "c", "d"]
    assert repr(plan) == "<ModelPlan for 4 tensors, which share 2 plans>"


def test_a_million_copies_cost_nothing():
    plan = plan_model(dict.fromkeys("ab", (4,)), "uint8", lm.Layout(lm.Mesh({"dp": 2**40})), on(2**41))
    assert len(set(plan.receives(2**41)["src"])) == 2


def test_local_layer_numbers_collide_and_leave_layers_uncovered():
    shapes = {f"layers.{layer}": (2, 2) for layer in range(8)}
    chunks = [(rank, chunk) for rank in range(2) for chunk in range(2)]
    with pytest.raises(lm.LayoutError, match=r"src has colliding entries for 'layers.0'.*does not cover 'layers.2'"):
        plan_model(shapes, "int8", [{f"layers.{i}": on(rank) for i in range(2)} for rank, _ in chunks], on(0))
    stages = [{f"layers.{4 * chunk + 2 * rank + i}": on(rank) for i in range(2)} for rank, chunk in chunks]
    assert plan_model(shapes, "int8", stages, on(0)).sends(1)["tensor"].tolist() == [2, 3, 6, 7]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dst": {"w": ROWS, "v": ROWS}}, lm.LayoutError, "dst has 'v', which shapes lacks"),
        ({"src": {"v": ROWS}}, lm.LayoutError, "src does not cover 'w'; it has 'v'"),
        ({"dtypes": {}}, lm.LayoutError, "dtypes does not cover 'w'"),
        ({"dtypes": object}, lm.LayoutError, "tensor 'w': dtype"),
        ({"shapes": {"w": (3, 2)}}, lm.LayoutError, "tensor 'w': .*does not divide"),
        ({"shapes": {"w": (-2,)}}, lm.LayoutError, "tensor 'w'"),
        ({"axes": {"v": (1, 0)}}, lm.LayoutError, "axes has 'v'"),
        ({"axes": {"w": (1, 1)}}, lm.LayoutError, r"tensor 'w': axes is \(1, 1\)"),
        ({"axes": {"w": 1}}, TypeError, "tensor 'w': axes must be a tuple"),
        ({"axes": (1, 0)}, TypeError, "axes must map names"),
        ({"shapes": [(4, 2)]}, TypeError, "shapes must map"),
        ({"shapes": {0: (4, 2)}}, TypeError, "must be strings"),
        ({"shapes": {"w": {4}}}, TypeError, "is no shape"),
        ({"src": [ROWS]}, TypeError, "src must be a Layout, a dict"),
        ({"dst": {"w": ROWS.mesh}}, TypeError, "tensor 'w': dst must be a Layout"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        plan_model(**{"shapes": {"w": (4, 2)}, "dtypes": "float32", "src": ROWS, "dst": ROWS} | changes)


def test_a_rank_with_no_part_gets_no_rows_and_a_wrong_one_is_refused():
    plan = plan_model({"w": (4, 2)}, "float32", ROWS, ROWS)
    assert len(plan.sends(7)) == len(plan.receives(7)) == 0
    with pytest.raises(lm.LayoutError, match="rank is -1"):
        plan.sends(-1)
    with pytest.raises(TypeError, match="rank must be an integer"):
        plan.receives(0.0)


def test_what_an_executor_is_handed():
    plan = plan_model({"mine": (4,), "theirs": (4,)}, "float32", {"mine": ROWS, "theirs": on(2)}, ROWS)
    own = [shard.name for shard in plan._shards(0, receiving=False)]
    assert pick({"mine": 1, "theirs": None}, own, plan.names, "shards") == [1]
    with pytest.raises(lm.LayoutError, match="shards has 'theirs', whose mesh this rank is not in"):
        pick({"mine": 1, "theirs": 2}, own, plan.names, "shards")
    with pytest.raises(TypeError, match="shards must map names to this rank's shards, not list"):
        pick([1], own, plan.names, "shards")
    with pytest.raises(TypeError, match="staging_bytes must be an integer, not str '1M'"):
        read_staging("1M")
