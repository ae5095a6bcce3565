"""A branch in the networks of three libraries, against the two plain networks that it stands for."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from helpers import cifar_resnet, enliven
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rlle.models.branch import Branched
from rlle.models.graft import graft
from rlle.models.last_stage import find_last_stage

SIDE = 64


class Logits(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_config(config)

    def forward(self, images):
        return self.model(images).logits


SMALL = {"hidden_size": 32, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 64}
NETWORKS = {
    "cifar": lambda: cifar_resnet(3),
    "timm resnet": lambda: timm.create_model("resnet10t"),
    "timm vit": lambda: timm.create_model("test_vit", img_size=SIDE),
    "timm convnext": lambda: timm.create_model("test_convnext"),
    "timm efficientnet": lambda: timm.create_model("test_efficientnet"),
    "timm swin": lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=SIDE, embed_dim=24),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(SIDE, 16, 6, 2, 32, 64),
    "torchvision densenet": lambda: torchvision.models.DenseNet(8, (2, 2, 4, 4), 16),
    "torchvision mobilenet": torchvision.models.mobilenet_v3_small,
    "transformers vit": lambda: Logits(transformers.ViTConfig(image_size=SIDE, **SMALL)),
    "transformers dinov2": lambda: Logits(transformers.Dinov2Config(image_size=56, **SMALL)),
    "transformers resnet": lambda: Logits(transformers.ResNetConfig(hidden_sizes=[16, 32, 64, 128], depths=[1] * 4)),
    "transformers swin": lambda: Logits(transformers.SwinConfig(image_size=SIDE, embed_dim=24, window_size=2)),
}


def flops_of(network, images):
    with FlopCounterMode(display=False) as counter:
        network(images)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", NETWORKS)
def test_one_pass_gives_the_features_of_the_network_and_of_its_trained_copy(name):
    images = torch.randn(3, 3, SIDE, SIDE)
    backbone = graft(enliven(NETWORKS[name](), SIDE), images).backbone
    stage = find_last_stage(backbone, (SIDE, SIDE))
    branched = Branched(backbone, stage.names)
    own, other = branched(images).chunk(2, dim=1)
    other.square().mean().backward()
    torch.optim.Adam([each for each in branched.parameters() if each.requires_grad], 0.01).step()

    trained = copy.deepcopy(backbone)
    for module in stage.names:
        trained.set_submodule(module, branched.network.get_submodule(module).copy)
    before, after = backbone(images).flatten(1), trained(images).flatten(1)
    assert (after - before).norm() > 0.01 * before.norm()
    tolerance = 1e-4 * max(before.abs().max(), after.abs().max()).item()
    torch.testing.assert_close(own, before, atol=tolerance, rtol=0)
    torch.testing.assert_close(branched(images), torch.cat([before, after], dim=1), atol=tolerance, rtol=0)
    assert 1.02 < flops_of(Branched(backbone, stage.names).requires_grad_(), images) / flops_of(backbone, images) < 1.35


def test_a_resnets_branch_is_its_last_stage():
    assert find_last_stage(cifar_resnet(3)[:-1], (32, 32)).names == ("layer3",)


def test_a_shortcut_around_every_late_block_leaves_no_stage():
    class Tangled(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(6))

        def forward(self, images):
            return sum(block(images) for block in self.blocks).mean((2, 3))

    assert find_last_stage(Tangled(), (8, 8)) is None
