from itertools import product

import pytest
import timm
import torch
import torchvision
from torch import nn

from rlle.inference.cpu import attention, packing
from rlle.inference.cpu.folding import for_inference
from rlle.inference.cpu.packing import Packed, can_pack
from rlle.models.backbones.timm_family import PooledTransformer
from rlle.runtime.device import choose_compute
from rlle.settings import RuntimeSettings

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
    packed = Packed(network, 4)
    for images in (torch.randn(4, 3, 16, 16), torch.randn(1, 3, 16, 16), torch.randn(3, 3, 16, 16)):
        torch.testing.assert_close(packed(images), network(images))
    used = [kernel is not None for uses in packed._kernels.values() for kernel in uses.values()]
    assert used == [1, 1, 1, 1, 0, 0] + [1, 1] * (torch.backends.cpu.get_cpu_capability() == "AVX512")


@needs_packing
@torch.no_grad()
def test_packed_weights_serve_only_the_shape_and_the_threads_that_they_were_packed_for(monkeypatch, four_threads):
    """Any other use gives the same values, and is many times slower."""
    pack, fitting = packing._pack_direct, []

    def watched(example, *rest):
        kernel, packed_for = pack(example, *rest), (example.shape, torch.get_num_threads())
        return lambda inputs: fitting.append((inputs.shape, torch.get_num_threads()) == packed_for) or kernel(inputs)

    monkeypatch.setattr(packing, "_pack_direct", watched)
    packed = Packed(nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 3, padding=1)), 5)
    for threads, batch in product((4, 2), (5, 1, 4)):
        torch.set_num_threads(threads)
        packed(torch.randn(batch, 3, 56, 56))
    assert len(fitting) > 8 and all(fitting)


@needs_packing
@pytest.mark.parametrize("fault", [lambda maps: maps * 1.01, lambda maps: maps[:, :1], lambda maps: maps * torch.nan])
@torch.no_grad()
def test_a_private_operator_that_computes_something_else_is_not_used(fault, monkeypatch):
    pack, layer, images = packing._pack_direct, nn.Conv2d(3, 8, 3), torch.randn(2, 3, 9, 9)
    monkeypatch.setattr(packing, "_pack_direct", lambda *given: lambda inputs: fault(pack(*given)(inputs)))
    assert torch.equal(Packed(layer, 2)(images), layer(images))


@needs_packing
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"stride": 2}, {"dilation": 2}, {"groups": 2}], ids=str)
@torch.no_grad()
def test_a_packed_convolution_equals_one_in_float64(options):
    layer, images = nn.Conv2d(64, 80, 3, padding=1, **options), torch.randn(4, 64, 7, 11)
    fast = (packed := Packed(layer, len(images)))(images)
    torch.testing.assert_close(fast.double(), layer.double()(images.double()), atol=5e-5, rtol=0)
    assert all(kernel for uses in packed._kernels.values() for kernel in uses.values())


@needs_packing
@torch.no_grad()
def test_a_bfloat16_stem_equals_a_float64_convolution():
    torch.manual_seed(0)
    layer, images = nn.Conv2d(3, 8, 7, stride=2, padding=3).bfloat16(), torch.randn(2, 3, 17, 20).bfloat16()
    fast = (packed := Packed(layer, 2))(images)
    torch.testing.assert_close(fast.double(), layer.double()(images.double()), atol=1e-4, rtol=2**-7)
    used = [kernel is not None for uses in packed._kernels.values() for kernel in uses.values()]
    assert used == [torch.ops.mkldnn._is_mkldnn_bf16_supported()]


@pytest.mark.parametrize("options", [{}, {"scale": 0.05}, {"is_causal": True}, {"attn_mask": torch.eye(200).bool()}])
def test_bfloat16_attention_equals_that_in_float64_and_leaves_masks_to_pytorch(options, monkeypatch):
    reference, calls = nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        attention, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or reference(*a, **k)
    )
    inputs = torch.randn(2, 200, 3, 4, 16).bfloat16().permute(2, 0, 3, 1, 4)
    fast = attention.attention(*inputs, dropout_p=0.0, **options)
    torch.testing.assert_close(fast.double(), reference(*inputs.double(), **options), atol=0.02, rtol=0.02)
    assert bool(calls) == bool(options.keys() - {"scale"})


def timm_vit(pool):
    return timm.models.VisionTransformer(32, 8, num_classes=0, global_pool=pool, embed_dim=16, depth=2, num_heads=2)


def torchvision_vit():
    network = torchvision.models.VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32)
    network.heads = nn.Identity()
    return network


def dinov2():
    network = timm.create_model("vit_small_patch14_dinov2", img_size=32, embed_dim=24, depth=3, num_heads=2)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.4)
    return PooledTransformer(network, 1)


def swin():
    return timm.models.SwinTransformer(32, num_classes=0, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)


@pytest.mark.parametrize("build", [lambda: timm_vit("token"), torchvision_vit, lambda: timm_vit("avg"), dinov2, swin])
@torch.no_grad()
def test_transformers_give_the_same_features_on_the_fast_path(build):
    network, images = build().eval(), torch.randn(3, 3, 32, 32)
    fast = for_inference(network, images[:1], choose_compute(RuntimeSettings(device="cpu", precision="fp32")))
    torch.testing.assert_close(fast(images), network(images))
