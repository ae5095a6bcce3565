"""Whether the network that `finetune` starts from already knows the classes of the data."""

from collections.abc import Sequence
from dataclasses import replace

from rlle.data.items import Item, sample_rows
from rlle.data.labels import label_tensor
from rlle.data.names import canonical
from rlle.finetuning.own_network import OwnHead
from rlle.inference.extractor import Extractor
from rlle.models.ensemble import Classifier
from rlle.runtime.device import choose_compute
from rlle.runtime.events import log
from rlle.settings import RuntimeSettings

_TRIED_IMAGES = 100
# A wrong order, or a network for other classes, stays near chance.
_LEAST_ACCURACY = 0.5
_LEAST_LEAD_OVER_CHANCE = 0.3


def knows_classes(network_classes: Sequence[str], classes: Sequence[str], *, is_users_own: bool) -> bool:
    """A published network must be for these classes. Three fruits among ImageNet's thousand are another task."""
    known = set(map(canonical, network_classes))
    return known >= set(classes) and (is_users_own or 2 * len(classes) >= len(known))


def with_named_outputs(head: OwnHead, backbone: Classifier, images: Sequence[Item], classes: Sequence[str]) -> OwnHead:
    """Name numbered outputs after the data's `classes`, in torchvision's alphabetical order, if a sample bears it out.

    Args:
        head: The user's own.
        backbone: It gives the features that the head takes.
        images: Labelled images.
        classes: Theirs, in alphabetical order. For numbers, that is 0, 1, 10, 11, 2 and so on.
    """
    if not head.is_numbered or len(head.classes) != len(classes) or list(classes) == head.classes:
        return head
    sample = [images[row] for row in sample_rows(len(images), _TRIED_IMAGES)]
    # An accelerator has not passed its trial step yet.
    extractor = Extractor(backbone, choose_compute(RuntimeSettings(device="cpu", precision="fp32")))
    extractor.reader.is_quiet = True  # The run itself names what is unreadable.
    features = extractor.extract(sample, "Trying the order of the classes")
    labels = label_tensor(features.items, classes, "--data")
    if labels is None:
        return head
    accuracy = (head.logits(features.values).argmax(1) == labels).double().mean().item()
    if accuracy < max(_LEAST_ACCURACY, 1 / len(classes) + _LEAST_LEAD_OVER_CHANCE):
        return head
    log.info("Your network's outputs are taken for the classes in alphabetical order, since that fits the images.")
    return replace(head, classes=list(classes))
