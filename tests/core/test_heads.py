import pytest
import timm
import torch

import rlle
from rlle.core.heads import heads_around


def test_heads_equal_separate_linear_layers():
    heads, features = rlle.Heads(6, 4, 3), torch.randn(5, 6)
    expected = torch.stack([features @ heads.weight[i].T + heads.bias[i] for i in range(3)], dim=1)
    torch.testing.assert_close(heads(features), expected)


@pytest.mark.parametrize(
    ("architecture", "classes", "base", "added", "unit"),
    [
        ("resnet50", 10, 23.53, 0.20, 1e6),
        ("resnet50", 100, 23.71, 2.05, 1e6),
        ("vit_base_patch16_224", 10, 85.81, 77, 1e3),
        ("vit_base_patch16_224", 100, 85.88, 0.77, 1e6),
    ],
)
def test_parameter_counts_match_table_6_of_the_paper(architecture, classes, base, added, unit):
    with torch.device("meta"):
        network = timm.create_model(architecture, num_classes=classes)
    heads = rlle.Heads(network.head_hidden_size, classes, 10)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 2) == base
    assert round(sum(p.numel() for p in heads.parameters()) / unit, 2 if unit == 1e6 else 0) == added


@pytest.mark.parametrize("count", [1, 2, 10])
def test_heads_around_a_layer_differ_and_average_to_it(count):
    weight, bias = torch.randn(4, 6), torch.randn(4)
    heads = heads_around(weight, bias, count)
    torch.testing.assert_close(heads.weight.mean(0), weight)
    torch.testing.assert_close(heads.bias.mean(0), bias)
    assert (torch.pdist(heads.weight.flatten(1)) > 0.1).all()
