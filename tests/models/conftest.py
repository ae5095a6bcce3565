from functools import wraps

import pytest
from timm.models import ResNet, VisionTransformer


@pytest.fixture
def small_timm_networks(monkeypatch):
    """Shrink timm's ResNets and ViTs, whose weights take longer to draw and to save than the rest of a test."""

    def shrink(network, **sizes):
        build = network.__init__
        monkeypatch.setattr(network, "__init__", wraps(build)(lambda *a, **options: build(*a, **options | sizes)))

    shrink(ResNet, channels=(64, 16, 16, 16))
    shrink(VisionTransformer, depth=2)
