import pytest
import timm
import torch
import torchvision
from torch import nn

import rlle
from rlle.config import RuntimeSettings
from rlle.models.folding import for_inference
from rlle.models.packing import Packed, can_pack, packed_heads
from rlle.models.winograd import Winograd
from rlle.runtime.device import choose_compute

needs_packing = pytest.mark.skipif(not can_pack(torch.device("cpu"), torch.float32), reason="needs oneDNN on x86")


@needs_packing
@torch.no_grad()
def test_packed_weights_are_used_and_change_nothing():
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3, stride=2, padding=1),
        torch.nn.Conv2d(8, 8, 3, groups=4, dilation=2, bias=False),
        torch.nn.Conv2d(8, 8, 3, padding="same"),  # Not for oneDNN's operator.
        torch.nn.Linear(4, 5),
    )
    packed, heads = Packed(network), rlle.Heads(512, 300)
    for images in (torch.randn(4, 3, 16, 16), torch.randn(1, 3, 16, 16)):
        torch.testing.assert_close(packed(images), network(images))
    assert [kernel is not None for uses in packed._kernels.values() for kernel in uses.values()] == [1, 1, 0, 1]
    for features in (torch.randn(3, 512), torch.randn(0, 512)):
        torch.testing.assert_close(packed_heads(heads)(features), heads(features))


@needs_packing
@pytest.mark.parametrize(
    ("shape", "options", "tiles"),
    [
        ((4, 64, 16, 16), {}, [64]),
        ((9, 64, 7, 11), {"bias": False}, [54]),
        ((5, 64, 56, 54), {}, [392, 392, 196]),
        ((1, 64, 16, 16), {}, []),  # Too few tiles.
        ((32, 64, 5, 5), {}, []),  # Mostly padding.
        ((4, 32, 16, 16), {}, []),
        ((4, 64, 32, 32), {"stride": 2}, []),
        ((4, 64, 16, 16), {"dilation": 2}, []),
        ((4, 128, 16, 16), {"groups": 2}, []),
    ],
)
@torch.no_grad()
def test_winograd_runs_where_it_pays_and_equals_a_float64_convolution(shape, options, tiles, monkeypatch):
    torch.manual_seed(0)
    layer, images, seen = nn.Conv2d(shape[1], 80, 3, padding=1, **options), torch.randn(shape), []
    packed, convolve = Packed(layer), Winograd._convolve
    packed(images)
    monkeypatch.setattr(Winograd, "_convolve", lambda self, given: seen.append(len(given)) or convolve(self, given))
    fast = packed(images)
    torch.testing.assert_close(fast.double(), layer.double()(images.double()), atol=5e-5, rtol=0)
    assert seen == tiles


@needs_packing
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Identity()])
@pytest.mark.parametrize("size", [(8, 12), (2, 2), (7, 8)])
@torch.no_grad()
def test_pooling_equals_pytorchs(dtype, activation, size):
    torch.manual_seed(0)
    images = torch.randn(3, 5, *size).to(dtype)
    for layer in (nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(2)):
        network = nn.Sequential(activation, layer)
        assert torch.equal(Packed(network)(images), network(images))
    images[0, 0, 1, 1] = -torch.nan
    assert Packed(nn.MaxPool2d(3, 2, 1))(images)[0, 0, 0, 0].isnan()


@needs_packing
@torch.no_grad()
def test_the_usual_pooling_records_no_places(monkeypatch):
    monkeypatch.delattr(torch, "max_pool2d")
    assert Packed(nn.MaxPool2d(3, 2, 1))(torch.arange(8.0).view(1, 1, 2, 4)).tolist() == [[[[5, 7]]]]


@needs_packing
@torch.no_grad()
def test_a_bfloat16_stem_equals_a_float64_convolution():
    torch.manual_seed(0)
    layer, images = nn.Conv2d(3, 8, 7, stride=2, padding=3).bfloat16(), torch.randn(2, 3, 17, 20).bfloat16()
    fast = Packed(layer)(images)
    torch.testing.assert_close(fast.double(), layer.double()(images.double()), atol=1e-4, rtol=2**-7)


def timm_vit(pool):
    return timm.models.VisionTransformer(32, 8, num_classes=0, global_pool=pool, embed_dim=16, depth=2, num_heads=2)


def torchvision_vit():
    network = torchvision.models.VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32)
    network.heads = nn.Identity()
    return network


def swin():
    return timm.models.SwinTransformer(32, num_classes=0, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)


@pytest.mark.parametrize(
    ("build", "shortened"),
    [(lambda: timm_vit("token"), 3), (torchvision_vit, 2), (lambda: timm_vit("avg"), 0), (swin, 0)],
)
@torch.no_grad()
def test_only_tokens_that_nothing_reads_are_skipped(build, shortened):
    torch.manual_seed(0)
    network, images = build().eval(), torch.randn(3, 3, 32, 32)
    kinds = [type(module) for module in network.modules()]
    fast = for_inference(network, images[:1], choose_compute(RuntimeSettings(device="cpu", precision="fp32")))
    torch.testing.assert_close(fast(images), network(images))
    assert sum(type(module).__name__ == "_FirstTokenLinear" for module in fast.modules()) == shortened
    assert [type(module) for module in network.modules()] == kinds
