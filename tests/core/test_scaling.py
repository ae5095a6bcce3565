"""Standard scores within clusters."""

import numpy as np
import pytest
import torch

from rlle.core.scaling import Leaning, Scaling, scores_among_the_others

LEANING = Leaning(1e-9)


def drawn(counts, means, deviations):
    clusters = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    values = torch.tensor(means)[clusters] + torch.tensor(deviations)[clusters] * torch.randn(len(clusters))
    return values.double()[:, None], clusters


def test_one_cluster_has_the_plain_mean_and_deviation():
    values, clusters = drawn([30], [5.0], [2.0])
    scaling = Scaling.of(values, clusters, LEANING).at(torch.tensor([0, 7]))
    assert scaling.mean[:, 0].tolist() == pytest.approx([values.numpy().mean()] * 2)
    assert scaling.deviation[:, 0].tolist() == pytest.approx([values.numpy().std(ddof=1)] * 2)


def test_a_cluster_of_few_images_leans_towards_all_as_documented():
    values, clusters = drawn([40, 3], [0.0, 4.0], [1.0, 1.0])
    everything, own = values.numpy(), values[40:].numpy()
    scaling = Scaling.of(values, clusters, LEANING)
    assert float(scaling.mean[1]) == pytest.approx((own.sum() + 3 * everything.mean()) / 6)
    assert float(scaling.deviation[1]) ** 2 == pytest.approx((2 * own.var(ddof=1) + 10 * everything.var(ddof=1)) / 12)


def test_ten_steady_images_keep_their_own_scale_beside_many_varied_ones():
    values, clusters = drawn([200, 10], [30.0, 1.0], [5.0, 0.01])
    scaling = Scaling.of(values, clusters, LEANING)
    assert float(scaling.mean[1]) == pytest.approx(1, abs=0.02) and float(scaling.deviation[1]) < 0.03


def test_each_image_is_scaled_by_the_others_alone():
    values, clusters = drawn([9, 5, 2, 1], [0.0, 1.0, 5.0, 2.0], [1.0, 0.1, 1.0, 1.0])
    expected = []
    for row in range(len(values)):
        others = torch.arange(len(values)) != row
        expected.append(
            Scaling.of(values[others], clusters[others], LEANING).scores(values[[row]], clusters[[row]]).item()
        )
    assert scores_among_the_others(values, clusters, LEANING)[:, 0].tolist() == pytest.approx(expected)


def test_small_and_large_classes_get_about_the_same_false_alarms():
    counts = [5] * 20 + [30] * 20
    means = [1.0] * 20 + [0.0] * 20
    alarms = []
    for _ in range(30):
        values, clusters = drawn(counts, means, [1.0] * 40)
        threshold = scores_among_the_others(values, clusters, LEANING).quantile(0.95)
        scores = Scaling.of(values, clusters, LEANING).scores(*drawn([50] * 40, means, [1.0] * 40))
        alarms.append((scores > threshold).double().view(2, -1).mean(1).tolist())
    small, large = np.mean(alarms, 0)
    assert 0.03 < large < small < 2 * large


@pytest.mark.parametrize("count", [1, 2, 5])
def test_it_stays_finite_when_the_images_are_few_and_all_the_same(count):
    same = torch.full((count, 1), 0.25)
    assert scores_among_the_others(same, torch.zeros(count, dtype=torch.long), LEANING).tolist() == [[0]] * count


def test_columns_beyond_the_clusters_own_have_one_scale():
    values, clusters = drawn([20, 20], [0.0, 9.0], [1.0, 3.0])
    scaling = Scaling.of(values.repeat(1, 2), clusters, Leaning(1e-9, own_columns=1))
    assert scaling.mean[:, 1].tolist() == pytest.approx([values.numpy().mean()] * 3)
    assert scaling.deviation[:, 1].tolist() == pytest.approx([values.numpy().std(ddof=1)] * 3)
    assert scaling.mean[1, 0] - scaling.mean[0, 0] > 7
