import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlle.runtime.lanes import in_lanes


@pytest.fixture(autouse=True)
def _four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_results_keep_their_order_and_the_caller_its_threads():
    second_done = threading.Event()

    def work(number):
        if number == 0:
            assert second_done.wait(30)
        if number == 1:
            second_done.set()
        return number, torch.get_num_threads()

    results = [(*result, torch.get_num_threads()) for result in in_lanes(work, range(7), 2)]
    assert results == [(number, 2, 4) for number in range(7)]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 4


def test_what_came_before_a_failing_source_still_arrives():
    def source():
        yield from range(5)
        raise OSError("gone")

    arrived = []
    with pytest.raises(OSError, match="gone"):
        arrived.extend(in_lanes(str, source(), 2))
    assert arrived == list("01234")
