import numpy as np
import pytest

from rlle.data.images.preprocessing import Preprocessing
from rlle.data.items import ArrayItem, BrokenItem
from rlle.data.loading.batches import load_item
from rlle.data.loading.loader import Loader

AS_IT_IS = Preprocessing(size=(2, 2), resize=2, interpolation="nearest", mean=(0, 0, 0), std=(1, 1, 1))


def numbered(count):
    for number in range(count):
        pixels = np.full((2, 2, 3), number, np.uint8)
        yield BrokenItem(str(number), None, "broken") if number % 5 == 3 else ArrayItem(str(number), None, pixels)


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 2), (8, 2), (7, 2), (50, 3), (8, 16)])
@pytest.mark.parametrize("count", [0, 1, 3, 56, 101])
@pytest.mark.parametrize("form", [list, iter])
def test_batches_are_full_and_in_order_however_the_work_is_split(batch_size, workers, count, form):
    batches = list(Loader(AS_IT_IS, workers).batches(form(numbered(count)), batch_size))
    expected = [range(count)[start : start + batch_size] for start in range(0, count, batch_size)]
    for batch, numbers in zip(batches, expected, strict=True):
        assert batch.paths == list(map(str, numbers))
        assert batch.errors == ["broken" if number % 5 == 3 else None for number in numbers]
        assert batch.pixels[:, 0, 0, 0].tolist() == [number for number in numbers if number % 5 != 3]


@pytest.mark.parametrize("count", [0, 8, 11])
@pytest.mark.parametrize("live", [False, True])
def test_the_images_before_a_failure_of_the_source_still_arrive(count, live):
    def failing():
        yield from numbered(count)
        raise OSError

    arrived = []
    with pytest.raises(OSError):
        for batch in Loader(AS_IT_IS, 2).batches(failing(), 8, live=live):
            arrived += batch.paths
    assert len(arrived) == count


def test_items_that_are_loaded_already_give_the_same_batches_and_are_not_opened_again(monkeypatch):
    items = [*numbered(6), ArrayItem("wide", None, np.zeros((4, 9, 3), np.uint8))]
    expected = list(Loader(AS_IT_IS, 2).batches(items, 4))
    loaded = [load_item(item, AS_IT_IS) for item in items]
    monkeypatch.setattr(ArrayItem, "open", lambda *_: pytest.fail("opened again"))
    batches = list(Loader(AS_IT_IS, 2).batches(loaded, 4))
    assert [batch.sizes for batch in batches] == [[(2, 2)] * 3, [(2, 2), (2, 2), (9, 4)]]
    for batch, reference in zip(batches, expected, strict=True):
        assert batch.errors == reference.errors
        np.testing.assert_array_equal(batch.pixels, reference.pixels)
