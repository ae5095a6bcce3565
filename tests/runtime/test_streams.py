import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlle.core.heads import Heads
from rlle.finetuning.training.schedule import Schedule
from rlle.finetuning.training.tabular import TabularTrainer
from rlle.runtime.streams import map_in_streams, one_ahead, started_pool

pytestmark = pytest.mark.usefixtures("four_threads")


def test_results_keep_their_order_and_the_caller_its_threads():
    second_done = threading.Event()

    def work(number):
        if number == 0:
            assert second_done.wait(30)
        if number == 1:
            second_done.set()
        return number, torch.get_num_threads()

    results = [(*result, torch.get_num_threads()) for result in map_in_streams(work, range(7), 2)]
    assert results == [(number, 2, 4) for number in range(7)]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 4


def test_a_thread_that_starts_meanwhile_gets_the_usual_number_of_threads():
    results = map_in_streams(str, range(9), 2)
    next(results)
    with ThreadPoolExecutor(1) as meanwhile:
        assert meanwhile.submit(torch.get_num_threads).result() == 4
    results.close()


def test_what_came_before_a_failing_source_still_arrives():
    def source():
        yield from range(5)
        raise OSError("gone")

    arrived = []
    with pytest.raises(OSError, match="gone"):
        arrived.extend(map_in_streams(str, source(), 2))
    assert arrived == list("01234")


def test_reading_ahead_loses_nothing_before_a_failure():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(one_ahead(6 // number for number in (3, 2, 0)))
    assert seen == [2, 3]


@pytest.mark.parametrize(("classes", "threads"), [(3, 1), (5000, 4)])
def test_small_steps_take_one_thread_and_give_the_others_back(four_threads, classes, threads):
    heads, seen = Heads(100, classes), []
    trainer = TabularTrainer(Schedule(40, [], 32, 2, 0), 0.1, 0)
    trainer.run(heads.parameters(), lambda _: seen.append(torch.get_num_threads()) or heads.bias.sum())
    assert seen == [threads] * 2 and torch.get_num_threads() == 4


def test_a_pool_that_a_stream_starts_leaves_the_default_for_new_threads_alone(four_threads):
    def start_another(_):
        with started_pool(1, "inner", threads_each=1) as inner:
            return torch.get_num_threads(), inner.submit(torch.get_num_threads).result()

    assert list(map_in_streams(start_another, range(2), 2)) == [(2, 1), (2, 1)]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 4
