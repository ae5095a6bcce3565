"""How a picture becomes a backbone's input. It travels with the weights, in every checkpoint."""

import math
from functools import cache, cached_property
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from rlle.data.images.pixels import MOST_COPIED_PIXELS, Decoding, Picture, as_image, shrunk, size_of
from rlle.errors import InputError
from rlle.settings import Framing, Interpolation
from rlle.settings.fields import BitDepth, Count, Positive

Side = Annotated[int, Field(ge=1, le=8192)]
Byte = Annotated[int, Field(ge=0, le=255)]

BLACK = (0, 0, 0)
# Pillow resizes a smaller picture before PyTorch has been called.
_LEAST_PIXELS_FOR_TORCH = 128 * 128
_TALL_STRIP = 4
_OPTIONAL = {"resolution", "framing", "fill", "floor_crop", "full_decode", "bgr", "longest"}


def _implied_framing(resize: object) -> Framing:
    return "crop" if isinstance(resize, int) else "squash"


class Preprocessing(BaseModel):
    """Resize, crop or pad around the centre, then normalise each channel as (value / 255 - mean) / std."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    size: tuple[Side, Side]
    """Height and width of the input."""
    resize: Side | tuple[Side, Side]
    """The short side before cropping, or a height and width."""
    framing: Framing = "crop"
    """Whether the picture covers that height and width, is squashed to them, or fits inside them."""
    interpolation: Interpolation
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]
    bit_depth: BitDepth | None = None
    """How many bits of a deep image are in use. None reads all 16."""
    resolution: Count | None = None
    """A picture with a longer short side is shrunk to this first, so that its sharpness does not make it novel."""
    fill: tuple[Byte, Byte, Byte] | None = None
    """The colour around a picture that is smaller than the input. Without one, it is stretched."""
    floor_crop: bool = False
    """A crop that would start at half a pixel starts before it, as in transformers. Else it rounds to even."""
    full_decode: bool = False
    """JPEGs are never decoded at reduced size, which would smooth what `nearest` leaves jagged."""
    bgr: bool = False
    """The backbone takes the normalised channels in reverse order."""
    longest: Annotated[float, Field(ge=1)] | None = None
    """The `elongation` of the training pictures. A longer picture is squashed to it, so that a crop hides no more."""

    @model_validator(mode="before")
    @classmethod
    def _with_framing(cls, values: Any) -> Any:
        return {"framing": _implied_framing(values.get("resize"))} | values if isinstance(values, dict) else values

    @model_serializer(mode="wrap")
    def _without_unused(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The optional fields are written only where they are in use. A model's id depends on that."""
        values: dict[str, Any] = serialise(self)
        if self.framing == _implied_framing(self.resize):
            values.pop("framing", None)
        return {key: value for key, value in values.items() if value or key not in _OPTIONAL}

    def described(self) -> dict[str, Any]:
        """Return the fields for a report or an exported model, which always name the framing."""
        return self.model_dump(mode="json") | {"framing": self.framing}

    @property
    def short_side(self) -> int:
        """The least that a picture's short side must have for resizing to enlarge nothing."""
        return int(np.max(self.resize))

    @property
    def finest_side(self) -> int:
        """The short side beyond which a picture's detail never reaches the backbone."""
        return min(self.short_side, self.resolution or self.short_side)

    def decoding(self) -> Decoding:
        # At twice the target size, a reduced JPEG decode is within a grey level of a full one.
        return Decoding(None if self.full_decode else 2 * self.short_side, self.bit_depth, self._said)

    @cached_property
    def _said(self) -> dict[str, str]:
        """A model warns of each topic once, however many passes it makes over its images."""
        return {}

    def overruled(self, bit_depth: int | None, resolution: int | None) -> "Preprocessing":
        """Return a copy with this bit depth and this resolution, where they are given."""
        return self.model_copy(
            update={"bit_depth": bit_depth or self.bit_depth, "resolution": resolution or self.resolution}
        )

    def at_size(self, side: int) -> "Preprocessing":
        """Return the same framing for a square input of another size."""
        height, width = self.size
        resize = (
            round(self.resize * side / min(height, width))
            if isinstance(self.resize, int)
            else (round(self.resize[0] * side / height), round(self.resize[1] * side / width))
        )
        return self.model_copy(update={"size": (side, side), "resize": resize})

    def reframed(
        self, framing: Framing | None, resize: int | None = None, interpolation: Interpolation | None = None
    ) -> "Preprocessing":
        """Return a copy with what is given of these. A picture that is squashed or padded is kept whole by default."""
        if resize and resize < min(self.size):
            raise InputError(
                f"--resize {resize} is less than the input's side of {min(self.size)}, which is cropped from it. "
                "To change the input's side, use --image-size."
            )
        update: dict[str, Any] = {}
        if interpolation:
            update |= {"interpolation": interpolation, "full_decode": interpolation == "nearest"}
        if resize or (framing and not framing == self.framing == "crop"):
            framing = framing or self.framing
            box = (resize, resize) if resize else self.size
            fill = (self.fill or BLACK) if framing == "pad" else None
            update |= {"framing": framing, "resize": max(box) if framing == "crop" else box, "fill": fill}
        return self.model_copy(update=update)

    def crop(self, image: Picture) -> np.ndarray:
        """Return the uint8 pixels [height, width, 3] that the backbone sees of an RGB picture."""
        if self.resolution:
            image = shrunk(as_image(image), self.resolution)
        full, (height, width) = self.resized(size_of(image)), self.size
        part = self._centre(image, full, (min(height, full[0]), min(width, full[1])))
        if part.shape[:2] == self.size:
            return part
        padded = np.full((height, width, 3), self.fill, np.uint8)
        top, left = (height - part.shape[0]) // 2, (width - part.shape[1]) // 2
        padded[top : top + part.shape[0], left : left + part.shape[1]] = part
        return padded

    def elongation(self, size: tuple[int, int]) -> float:
        """Return how many times as long as the input's shape a picture of this width and height is, either way."""
        ratio = size[0] * self.size[0] / (size[1] * self.size[1])
        return max(ratio, 1 / ratio)

    def shares_kept(self, size: tuple[int, int]) -> tuple[float, float]:
        """Return how much of the height, and of the width, `crop` keeps of a picture of this width and height."""
        height, width = self.resized(size)
        return min(1, self.size[0] / height), min(1, self.size[1] / width)

    def _centre(self, picture: Picture, full: tuple[int, int], kept: tuple[int, int]) -> np.ndarray:
        """Resize to `full`, and return the middle `kept`. Both are a height and a width."""
        (full_height, full_width), (height, width) = full, kept
        own_width, own_height = size_of(picture)
        if (own_height, own_width) == full == kept:
            return np.asarray(picture)
        resampling = Image.Resampling[self.interpolation.upper()]
        if own_width < full_width and own_height > _TALL_STRIP * full_height:
            # Both libraries widen a picture before they shorten it, which would take many times its memory.
            picture, own_height = as_image(picture).resize((own_width, full_height), resampling), full_height
        whole_pixel = int if self.floor_crop else round
        left, top = whole_pixel((full_width - width) / 2), whole_pixel((full_height - height) / 2)
        if _torch_is_faster(self.interpolation, (own_height, own_width), full, kept):
            return _resampled_by_torch(picture, full, self.interpolation)[top : top + height, left : left + width]
        image = as_image(picture)
        across, down = own_width / full_width, own_height / full_height
        # Resampling only what the crop keeps gives the pixels of resize-then-crop, for less work.
        right, bottom = min((left + width) * across, image.width), min((top + height) * down, image.height)
        return np.asarray(image.resize((width, height), resampling, (left * across, top * down, right, bottom)))

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the height and width that a picture has before it is cropped or padded.

        Args:
            size: Its own width and height, as Pillow gives them.
        """
        own_width, own_height = size
        if isinstance(self.resize, int):
            height = self.resize * own_height // min(size)
            width = self.resize * own_width // min(size)
        elif self.framing == "squash":
            height, width = self.resize
        else:
            ratio = (max if self.framing == "pad" else min)(own_height / self.resize[0], own_width / self.resize[1])
            height = round(own_height / ratio)
            width = round(own_width / ratio)
        if self.longest and self.framing == "crop":
            shape = self.size[1] / self.size[0]
            height = min(height, round(self.longest * width / shape))
            width = min(width, round(self.longest * height * shape))
        least = (1, 1) if self.fill else self.size
        return max(height, least[0]), max(width, least[1])


def _torch_is_faster(interpolation: str, own: tuple[int, int], full: tuple[int, int], kept: tuple[int, int]) -> bool:
    """With AVX, PyTorch resizes a photo several times as fast as Pillow, to the same pixels but for rounding."""
    if interpolation not in ("bilinear", "bicubic") or math.prod(own) > MOST_COPIED_PIXELS or not _has_avx():
        return False
    if own[0] >= 2 * full[0] and own[1] >= 2 * full[1]:
        return True
    # PyTorch also resizes what the crop drops, which for a long strip is nearly everything.
    return _LEAST_PIXELS_FOR_TORCH <= math.prod(full) <= 4 * math.prod(kept)


@cache
def _has_avx() -> bool:
    import torch  # Not at the top: `--help` and `info` read this module, and start without torch.

    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _resampled_by_torch(picture: Picture, size: tuple[int, int], interpolation: str) -> np.ndarray:
    import torch

    array = picture if isinstance(picture, np.ndarray) else np.array(picture)
    pixels = torch.from_numpy(array)[None].permute(0, 3, 1, 2)
    resized: np.ndarray = torch.nn.functional.interpolate(pixels, size, mode=interpolation, antialias=True).numpy()[0]
    return resized.transpose(1, 2, 0)
