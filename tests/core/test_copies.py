import torch

from rlle.core.copies import copy_groups, representatives, shot_groups


def test_only_near_identical_rows_are_grouped():
    originals = 100 + torch.randn(40, 64)
    groups = copy_groups(torch.cat([originals, originals[:5] + 0.1 * torch.randn(5, 64), originals[:1]]))
    assert len(set(groups[:40])) == 40
    assert groups[40:] == [*groups[:5], groups[0]]


def test_pictures_with_more_copies_than_neighbours_are_grouped():
    groups = copy_groups(torch.randn(6, 64).repeat(30, 1) + 0.02 * torch.randn(180, 64))
    assert groups == groups[:6] * 30 and len(set(groups)) == 6


def test_exposures_are_grouped_although_they_change_the_features_and_the_pixels():
    features = torch.randn(20, 64).repeat(6, 1) + 0.7 * torch.randn(120, 64)
    pictures = torch.rand(20, 256).repeat(6, 1) ** (0.5 + torch.rand(120, 1)) * (0.3 + torch.rand(120, 1))
    groups = shot_groups(features, pictures + 0.01 * torch.randn(120, 256))
    assert groups == groups[:20] * 6
    assert len(set(groups)) == 20


def test_different_objects_of_a_rare_kind_are_not_shots_of_one():
    features = torch.cat([torch.randn(40, 64), 3 * torch.randn(64) + 0.3 * torch.randn(5, 64)])
    assert len(set(shot_groups(features, torch.rand(45, 256)))) == 45


def test_different_parts_in_one_jig_are_not_shots_of_one():
    pictures = torch.rand(256) + 0.02 * torch.randn(60, 256)
    assert len(set(shot_groups(torch.randn(60, 64), pictures))) == 60


def test_a_slowly_changing_scene_is_not_one_group():
    time = torch.linspace(0, 1, 100)[:, None]
    groups = shot_groups(torch.randn(64).lerp(torch.randn(64), time), torch.rand(256).lerp(torch.rand(256), time))
    assert max(map(groups.count, groups)) <= 10


def test_only_the_most_uncertain_row_of_a_group_is_picked():
    uncertainty = torch.tensor([1.0, 5, 4, 3, 2])
    assert representatives(uncertainty, torch.eye(5), 5, None, ["a", "b", "b", "a", 4]) == {1: [2], 3: [0], 4: []}
