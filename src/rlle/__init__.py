"""Teach a pretrained image classifier to say "I don't know".

The public API is the names in `__init__.pyi`. They load on first use, so `import rlle` does not import torch.
"""

import lazy_loader

__version__ = "0.5.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
