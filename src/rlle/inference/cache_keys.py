"""What a cached result depends on. A change to any of it starts a new folder in the cache."""

from rlle.checkpoints.tensors import fingerprint
from rlle.data.items import digest_of
from rlle.inference.encoder import PatchTap
from rlle.models.ensemble import Classifier
from rlle.runtime.versions import code_digest

# The code and the libraries between an image and its features, whichever backend runs. Some are extras.
PIPELINE = (
    "data/corruptions/*.py",
    "data/images/*.py",
    "data/loading/batches.py",
    "data/repulsion.py",
    "inference/encoder.py",
    "models/backbones/*_family.py",
    "models/ensemble.py",
)
_LIBRARIES = (
    "imagecodecs", "numpy", "pillow", "pillow-heif", "simplejpeg", "tifffile", "timm", "torch", "torchvision",
    "transformers",
)  # fmt: skip
_PATCH_PIPELINE = ("core/patch_bank.py", "models/patch_layers.py")


def features_key(classifier: Classifier, backend_identity: str) -> str:
    return digest_of(
        backend_identity,
        code_digest(PIPELINE, _LIBRARIES),
        classifier.origin.architecture.model_dump_json(),
        classifier.preprocessing.model_dump_json(),
        fingerprint(classifier.backbone.state_dict()),
    ).hex()


def patches_key(features: str, patch_tap: PatchTap) -> str:
    """Return the key of what the tap gives, beside the features that have the key `features`."""
    parts = [features, code_digest(_PATCH_PIPELINE), str(patch_tap.layer)]
    if patch_tap.bank:
        searched = {name: tensor for name, tensor in patch_tap.bank.tensors.items() if name in ("patches", "spreads")}
        parts += [fingerprint(searched), str(patch_tap.bank.section_sizes)]
    return digest_of(*parts).hex()
