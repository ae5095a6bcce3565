"""What a baseline is fitted on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

Scorer = Callable[[Tensor], Tensor]

_IMAGES_AT_ONCE = 4096


@dataclass(frozen=True)
class Reference:
    """A linear classifier, and the images that it was trained on."""

    weight: Tensor  # float64 [classes, features]
    bias: Tensor  # float64 [classes]
    features: Tensor  # [images, features]
    labels: Tensor  # [images]

    def logits(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield features in float64, a few at a time, with their labels."""
        for features, labels in zip(
            *(each.split(_IMAGES_AT_ONCE) for each in (self.features, self.labels)), strict=True
        ):
            yield features.double(), labels

    def by_class(self) -> Iterator[Tensor]:
        """Yield the features of each class that has any, in float64."""
        for label in self.labels.unique():
            yield self.features[self.labels == label].double()
