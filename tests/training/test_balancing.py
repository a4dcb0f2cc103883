"""The plan that shares out passes. test_distributed.py checks the gradients on two ranks."""

from itertools import zip_longest

from hypothesis import given
from hypothesis import strategies as st

from rtwi_train.training.balancing import PASS_OVERHEAD, deal, duration

SIZES = st.lists(st.lists(st.integers(1, 20_000), max_size=6), min_size=1, max_size=8)


@given(SIZES)
def test_every_pass_runs_once_and_never_later_than_without_balancing(sizes):
    rounds = deal(sizes)
    places = [(rank, index) for rank, of_rank in enumerate(sizes) for index in range(len(of_rank))]
    assert sorted(place for one in rounds for place in one.values()) == places
    assert all(one.keys() <= set(range(len(sizes))) for one in rounds)
    at_home = zip_longest(*(sorted(of_rank, reverse=True) for of_rank in sizes), fillvalue=0)
    assert duration(sizes) <= sum(PASS_OVERHEAD + max(passes) for passes in at_home)


def test_passes_move_only_where_that_helps():
    assert deal([[9, 2], [3, 8]]) == [{0: (0, 0), 1: (1, 1)}, {0: (0, 1), 1: (1, 0)}]
    assert duration([[9, 8, 3, 2], []]) == 9 + 3 + 2 * PASS_OVERHEAD
