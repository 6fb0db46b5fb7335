import random

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath import Cut, Layout, Mesh, reference
from layoutmath.reference import algebra
from tests.core.algebra.cases import random_einsum
from tests.core.oracle import check_value, twin
from tests.strategies import generated, random_terms

MESH = Mesh({"dp": 2, "tp": 4})


def on_mesh(*dims, **options):
    return Layout(MESH, dims, **options)


def moved_operands(case, inputs):
    """Each operand whole, and in its shards after the move. Partial values all differ, and padding is zero."""
    wholes, shards = [], []
    for seed, (shape, spec, target) in enumerate(zip(case.shapes, case.layouts, inputs, strict=True)):
        given_shards = {rank: np.nan_to_num(x) for rank, x in random_terms(spec.build(reference), shape, seed).items()}
        wholes.append(spec.build().merge(given_shards, shape))
        shards.append(lm.plan(shape, spec.build(), target).apply(given_shards))
    return wholes, shards


def check_law(case, operation=np.einsum, **options):
    found = lm.propagate(case.equation, case.shapes, [spec.build() for spec in case.layouts], **options)
    wholes, shards = moved_operands(case, found.inputs)
    whole, ranks = np.asarray(operation(case.equation, *wholes)), found.output.mesh.ranks
    results = {rank: np.asarray(operation(case.equation, *(each[rank] for each in shards))) for rank in ranks}
    reduced = lm.plan(whole.shape, found.output, found.output.replace(partial=())).apply(results)
    for rank in ranks:
        elements = twin(found.output).elements(whole.shape, rank)
        got = results[rank] if not found.output.partial else reduced[rank]
        places = [place for place, element in enumerate(elements) if element is not None]
        np.testing.assert_allclose(got.ravel()[places], whole.ravel()[[elements[at] for at in places]], atol=1e-6)
    check_value(found.output, found.output)
    assert lm.propagate(case.equation, case.shapes, found.inputs, **options) == found, "operands that fit are kept"
    return found


@given(generated(random_einsum))
def test_the_einsum_of_the_shards_is_the_shard_of_the_einsum(case):
    check_law(case)


def test_many_einsums_obey_the_law():
    outputs = [check_law(random_einsum(random.Random(seed))).output for seed in range(200)]
    assert sum(bool(output.partial) for output in outputs) > 40
    assert sum(bool(output.dims) for output in outputs) > 80


@given(generated(random_einsum))
def test_an_operation_that_is_not_linear_gets_whole_values_and_whole_dims(case):
    def bent(equation, *operands):
        return np.sin(np.einsum(equation, *map(np.abs, operands)))

    assert not check_law(case, bent, linear=False).output.partial


def check_fewest_bytes(case, dtypes):
    layouts, itemsizes = [spec.build() for spec in case.layouts], [np.dtype(dtype).itemsize for dtype in dtypes]
    inputs = lm.propagate(case.equation, case.shapes, layouts, dtypes=dtypes).inputs
    moved = sum(
        lm.plan(*move).moved * size for *move, size in zip(case.shapes, layouts, inputs, itemsizes, strict=True)
    )
    assert moved == algebra.fewest_moved(case.terms, case.shapes, list(map(twin, layouts)), itemsizes)
    return moved


def test_no_choice_moves_fewer_bytes():
    moved = []
    for rng in map(random.Random, range(40)):
        case = random_einsum(rng, plain=True)
        moved.append(check_fewest_bytes(case, [rng.choice(("int8", "float32")) for _ in case.terms]))
    assert sum(map(bool, moved)) > 12


@pytest.mark.parametrize(
    ("equation", "layouts", "output"),
    [
        ("bsi,oi->bso", [on_mesh("dp"), on_mesh("tp")], on_mesh("dp", None, "tp")),
        ("bsi,oi->bso", [on_mesh("dp", None, "tp"), on_mesh(None, "tp")], on_mesh("dp", partial="tp")),
        ("bhqd,bhkd->bhqk", [on_mesh("dp", "tp")] * 2, on_mesh("dp", "tp")),
        ("ij,jk", [on_mesh(partial="tp"), on_mesh(None, "dp")], on_mesh(None, "dp", partial="tp")),
        ("ij,jk", [on_mesh(partial="tp"), on_mesh(partial="dp")], on_mesh(partial=("dp", "tp"))),
        ("...i,i->...", [on_mesh(Cut("tp", zigzag=True)), on_mesh()], on_mesh(Cut("tp", zigzag=True))),
        ("ij->ji", [on_mesh("tp", partial={"dp": "max"})], on_mesh(None, "tp", partial={"dp": "max"})),
    ],
)
def test_operands_that_fit_are_kept(equation, layouts, output):
    shapes = [(8,) * len(term.replace("...", "ab")) for term in equation.split("->")[0].split(",")]
    assert lm.propagate(equation, shapes, layouts) == (tuple(layouts), output)


def test_shared_heads_are_not_summed_twice():
    shared = on_mesh(Cut("tp", uneven="repeat"))
    found = lm.propagate("h,h->", [(2,), (2,)], [shared, shared])
    shards = [[layout.shard(np.ones(2), rank) for layout in found.inputs] for rank in MESH.ranks]
    assert found.output.merge({rank: np.array(x @ y) for rank, (x, y) in enumerate(shards)}, ()) == 2


def test_the_smaller_operand_moves_on_a_million_ranks():
    mesh = Mesh({"tp": 2**20})
    rows = Layout(mesh, ("tp",))
    assert lm.propagate("ij,jk->ik", [(2**41, 2**20), (2**20, 4)], [rows, rows]).inputs == (rows, Layout(mesh))


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij->i", [(4, 4), (4, 4)], "1 operands"),
        ("ijk,jk", [(4, 4), (4, 4)], "'ijk' does not fit"),
        ("i1,jk", [(4, 4), (4, 4)], "only letters"),
        ("ij,jk->ii", [(4, 4), (4, 4)], "'i' twice"),
        ("ij,jk->z", [(4, 4), (4, 4)], "'z'"),
        ("...j,jk->k", [(4, 4), (4, 4)], "in the result too"),
        ("ij,jk", [(4, 4), (8, 4)], "another length"),
        ("ii,jk", [(4, 1), (4, 4)], "another length"),
        ("ij,jk", [(4, 4), (3, 4)], "does not divide"),
        ("ij,jk", [(4, 4)], "one for each"),
    ],
)
def test_what_is_no_einsum_is_refused(equation, shapes, message):
    with pytest.raises(lm.LayoutError, match=message):
        lm.propagate(equation, shapes, [on_mesh("tp")] * 2)


def test_other_bad_arguments_are_refused():
    with pytest.raises(lm.LayoutError, match="one mesh"):
        lm.propagate("i,i", [(4,), (4,)], [on_mesh(), Layout(Mesh({"tp": 8}))])
    with pytest.raises(lm.LayoutError, match="dtypes"):
        lm.propagate("i", [(4,)], [on_mesh()], dtypes=[])
    for arguments in [(None, [(4,)], [on_mesh()]), ("i", [4], [on_mesh()]), ("i", [(4,)], ["tp"])]:
        with pytest.raises(TypeError):
            lm.propagate(*arguments)
