"""The order in which images are worth a person's answer."""

import torch

from rlle.core.reviewing import in_order_of_worth, worth_of


def order_of(kinds, p_values):
    """Images of one kind have nearly the same features."""
    features = torch.eye(8)[kinds] + 1e-3 * torch.rand(len(kinds), 8)
    p_values = torch.tensor(p_values, dtype=torch.float64)
    return in_order_of_worth(-p_values, p_values, features, 0.05)


def test_each_kind_of_doubtful_image_gets_a_card_before_any_gets_a_second():
    kinds = [0] * 20 + [1] * 8 + [2] * 3 + [3] * 40 + [4]
    order = order_of(kinds, [0.06] * 20 + [0.04] * 8 + [0.07] * 3 + [0.9] * 40 + [0.001])
    first = [(kinds[row], side) for row, side in list(order.items())[:5]]
    assert first == [(0, "passed"), (1, "rejected"), (4, "strangest"), (2, "passed"), (3, "passed")]
    assert sorted(order) == list(range(len(kinds)))
    assert worth_of(order).argsort(descending=True).tolist() == list(order)


def test_a_pool_without_unknowns_or_of_one_image_is_ordered_too():
    assert list(order_of([0, 1, 2, 3], [0.9, 0.06, 0.5, 0.2]).items()) == [(row, "passed") for row in (1, 3, 2, 0)]
    assert order_of([0], [0.01]) == {0: "rejected"}
