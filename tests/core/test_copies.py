import torch

from rlle.core.copies import copy_groups


def test_only_near_identical_rows_are_grouped():
    originals = 100 + torch.randn(40, 64)
    groups = copy_groups(torch.cat([originals, originals[:5] + 0.1 * torch.randn(5, 64), originals[:1]]))
    assert len(set(groups[:40])) == 40
    assert groups[40:] == [*groups[:5], groups[0]]


def test_pictures_with_more_copies_than_neighbours_are_grouped():
    groups = copy_groups(torch.randn(6, 64).repeat(30, 1) + 0.02 * torch.randn(180, 64))
    assert groups == groups[:6] * 30 and len(set(groups)) == 6
