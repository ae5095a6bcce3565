"""Strays and clusters, among made-up features."""

import pytest
import torch
from torch.nn.functional import normalize

from rlle.core.clusters import find_clusters, is_steady
from rlle.core.strays import find_strays, find_strays_by_patches

WIDTH = 200


def kind(count, spread=0.3, centre=None):
    centre = torch.randn(WIDTH) if centre is None else centre
    return centre + spread * torch.randn(count, WIDTH)


def strays_of(*kinds, classes=None, trusted=None):
    features = torch.cat(kinds)
    labels = torch.cat(
        [torch.full((len(each),), label) for each, label in zip(kinds, classes or [0] * len(kinds), strict=True)]
    )
    trusted = torch.empty(0, WIDTH) if trusted is None else trusted
    return find_strays(features, labels, torch.arange(len(features)), trusted).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("alike", [True, False])
def test_a_tenth_of_a_class_is_set_aside_alike_or_not(alike):
    odd = kind(10, 0.001) if alike else torch.randn(10, WIDTH)
    assert strays_of(kind(90), odd) == list(range(90, 100))


def test_clean_images_a_second_product_and_a_rare_pose_are_no_strays():
    centre = torch.randn(WIDTH)
    assert strays_of(kind(200)) == strays_of(kind(75, 0.02), kind(25)) == []
    assert strays_of(kind(95, centre=centre), kind(5, centre=centre + 0.15 * torch.randn(WIDTH))) == []


def test_an_image_like_another_class_or_like_a_trusted_one_is_no_stray():
    first, second = kind(50), kind(52)
    assert strays_of(first, second[:2], second[2:], classes=[0, 0, 1]) == []
    assert strays_of(first, second[:2]) == [50, 51] and strays_of(first, second[:2], trusted=second[2:6]) == []


def test_blank_frames_in_every_class_do_not_vouch_for_each_other():
    blank = kind(6, 0.001)
    kinds = [kind(40), kind(40), kind(40), *blank.split(2)]
    assert strays_of(*kinds, classes=[0, 1, 2, 0, 1, 2]) == list(range(120, 126))


def test_a_steady_class_is_judged_by_its_own_spread():
    centre = torch.randn(WIDTH)
    assert strays_of(kind(60), kind(60, 0.002, centre), kind(1, 0.2, centre), classes=[0, 1, 1]) == [120]


def test_like_defects_in_one_spot_are_found_by_their_patches():
    vectors = torch.randn(4, 4, 32) + 0.1 * torch.randn(60, 4, 4, 32)
    vectors[:5, 2, 1] = torch.randn(32) + 0.1 * torch.randn(5, 32)
    marks = find_strays_by_patches(
        normalize(vectors, dim=3).half(), torch.zeros(60, dtype=torch.long), torch.arange(60)
    )
    assert marks.nonzero()[:, 0].tolist() == list(range(5))


def test_products_in_one_folder_are_told_apart_and_one_product_is_not_split():
    products = [kind(65, 0.02), kind(45), kind(13)]
    features = torch.cat([*(each[5:] for each in products), kind(80)])
    labels = torch.tensor([1] * 108 + [0] * 80)
    clusters = find_clusters(features, labels, torch.arange(188))
    assert clusters.classes.tolist() == [1, 1, 1]
    assigned = clusters.assign(torch.cat([each[:5] for each in products]), torch.ones(15, dtype=torch.long), 2).view(
        3, 5
    )
    assert sorted(row.unique().item() for row in assigned) == [2, 3, 4]
    assert clusters.assign(products[0], torch.zeros(65, dtype=torch.long), 2).unique().tolist() == [0]
    assert find_clusters(features[108:], labels[108:], torch.arange(80)) is None


def test_one_steady_product_among_others_makes_the_images_steady():
    labels = torch.zeros(100, dtype=torch.long)
    assert is_steady(torch.cat([kind(70), kind(30, 0.01)]), labels) and not is_steady(kind(100), labels)
