"""What a group promises, on ranks that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from layoutmath import LayoutError
from layoutmath.distributed.group import Group, as_group


class ThreadGroup(Group):
    def __init__(self, rank, table, barrier):
        super().__init__(rank, range(len(table)))
        self.table, self.barrier = table, barrier

    def all_gather_bytes(self, data):
        self.table[self.rank] = data
        self.barrier.wait()
        gathered = list(self.table)
        self.barrier.wait()
        return gathered


def on_threads(size, program):
    """What `program(group)` returns or raises on each rank."""
    table, barrier = [None] * size, threading.Barrier(size, timeout=30)
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(program, ThreadGroup(rank, table, barrier)) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]


def test_values_are_shared_in_the_order_of_the_ranks():
    assert on_threads(3, lambda group: group.share({"r": [group.rank]})) == [[{"r": [0]}, {"r": [1]}, {"r": [2]}]] * 3


def test_a_difference_is_raised_on_all_ranks():
    assert on_threads(3, lambda group: group.agree("the path", "a")) == [None] * 3
    for error in on_threads(3, lambda group: group.agree("the path", "ab"[group.rank == 2])):
        assert isinstance(error, LayoutError) and "rank 2" in str(error) and "the path" in str(error)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(LayoutError, LayoutError), (TypeError, TypeError), (OSError, OSError), (KeyError, RuntimeError)],
)
def test_an_error_on_one_rank_is_raised_on_all(raised, seen):
    def program(group):
        with group.together():
            if group.rank == 1:
                raise raised("no luck")

    for error in on_threads(3, program):
        assert isinstance(error, seen) and str(error).startswith("rank 1: ") and "no luck" in str(error)


def test_without_a_job_an_error_stays_what_it_is():
    group = as_group(None)
    assert (group.rank, group.size, group.share((1, 2))) == (0, 1, [(1, 2)])
    with pytest.raises(KeyError), group.together():
        raise KeyError("no luck")


def test_a_wrong_type_is_refused():
    with pytest.raises(TypeError, match=r"comm must be .*, not str"):
        as_group("world")
