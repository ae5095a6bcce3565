"""Where a backbone came from, and how to build it again. Checkpoints store this, and `info` reads it without torch."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, SerializerFunctionWrapHandler, model_serializer

from rlle.settings.fields import Positive

Library = Literal["timm", "torchvision", "transformers", "scratch"]
LayerKind = Literal["linear", "relu", "batch_norm", "layer_norm"]

_OPTIONAL = ("pooled_block", "hidden_layers", "branch", "revision")


class Record(BaseModel):
    """An immutable part of a checkpoint's metadata."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Architecture(Record):
    """What it takes to build a network again, without its weights."""

    library: Library
    name: str
    arguments: dict[str, JsonValue] = {}
    layer_norm_eps: Positive | None = None
    """For weights converted from a library that has another default."""
    removed: tuple[str, ...] = ()
    """The classifier's layers, which the heads replace."""
    pooled_block: int | None = Field(default=None, ge=0)
    """For a timm vision transformer: the features are the class token, and the mean of this block's patch tokens."""
    hidden_layers: tuple[LayerKind, ...] = ()
    """What the user's own head has before its last layer. These follow the network, and give the features."""
    branch: tuple[str, ...] = ()
    """The modules of the last stage, in the order in which they run, if a trained copy of them runs beside them."""
    revision: str | None = None
    """The commit on Hugging Face that the weights came from."""

    @model_serializer(mode="wrap")
    def _without_unused(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused = {key for key in _OPTIONAL if getattr(self, key) in (None, ())}
        return {key: value for key, value in serialise(self).items() if key not in unused}


class Origin(Record):
    """Where a backbone came from."""

    requested: str
    loaded: str
    """The weights that were really loaded, after any fallback."""
    architecture: Architecture

    @property
    def is_users_own(self) -> bool:
        """The weights came from `--weights`, so rlle does not know what they trained on."""
        return self.loaded.startswith("file:")
