from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpc_retina.training.devices import prefetch, thread_map

POOL = ThreadPoolExecutor(3)


@given(st.lists(st.integers()), st.integers(1, 4))
def test_working_ahead_is_a_map(items, threads):
    assert list(prefetch(abs, items, POOL, threads)) == list(map(abs, items))


def test_it_takes_only_a_few_items_more_than_are_used_and_passes_errors_on():
    items = count()
    with closing(prefetch(abs, items, POOL, 2)) as results:
        assert list(islice(results, 10)) == list(range(10))
    assert next(items) <= 15
    with pytest.raises(ZeroDivisionError):
        list(prefetch(lambda n: 1 / n, [2, 1, 0], POOL))


def test_threads_divide_the_cores_and_give_them_back():
    torch.set_num_threads(4)
    try:
        assert set(thread_map(lambda _: torch.get_num_threads(), range(9), most=2)) == {2}
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(1)
