"""A sample of the training images' patches, and how far new patches are from it.

This is PatchCore's idea (Roth et al., 2022), with three changes. No patch is chosen to stand for others, so leaving an
image's own patches out gives the distance that a new image would have; a greedy coreset would be left with holes.
Each class has its own section, so that the patches of a known defect don't make it look usual on a good part. And under
a steady camera, a distance counts relative to how far apart the patches lie in that region.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

_PATCHES = 4096
_MOST_BYTES = 8 << 20
# With more classes, a section would be too small to know its class, so they all share one.
MOST_SECTIONS = 64
_LEAST_PER_SECTION = 32
# Several neighbours, so that one blemish among the training patches does not excuse every defect like it.
_NEIGHBOURS = 3
_STRANGEST_PATCHES = 3
_SPREAD_NEIGHBOURS = 8
_LEAST_REACH = 1e-3  # Patches are kept in float16.
# A random draw alone would miss what is rare but normal, such as a sticker on some parts.
_RARE_SHARE = 0.25
_ADDED_PER_IMAGE = 16
_MOST_ADDED = 1024
_ADDED_FOR_NEW_SECTION = 256


@dataclass(frozen=True)
class PatchLayer:
    """A layer of a backbone, and the grid that it gives."""

    name: str
    rows: int
    columns: int
    channels: int


def patch_vectors(grids: Tensor) -> Tensor:
    """Average each patch with its surroundings, and bring it to unit length.

    Args:
        grids: A layer's output, [images, rows, columns, channels]. The result has the same shape.
    """
    around = avg_pool2d(grids.permute(0, 3, 1, 2), 3, stride=1, padding=1, count_include_pad=False)
    return normalize(grids + around.permute(0, 2, 3, 1), dim=3)


def nearest_distances(cosines: Tensor) -> Tensor:
    """Return the mean cosine distance to the nearest patches, [...].

    Args:
        cosines: With every patch to compare with, [..., patches].
    """
    nearest = cosines.topk(min(_NEIGHBOURS, cosines.shape[-1])).values
    return 1 - nearest.float().mean(-1)


def strangeness_of(distances: Tensor) -> Tensor:
    """Return the mean distance of each image's strangest patches, [images, sections].

    Args:
        distances: What `BankSearch.distances` gave.
    """
    by_patch = distances.flatten(1, 2)
    return by_patch.topk(min(_STRANGEST_PATCHES, by_patch.shape[1]), dim=1).values.mean(1)


@dataclass(frozen=True)
class BankSearch:
    """A bank's patches as offsets from their mean. In half precision, cosines near 1 would all round alike."""

    offsets: Tensor  # [patches, channels]
    centre: Tensor  # float32 [channels]
    section_sizes: list[int]
    spreads: Tensor | None  # float32 [patches]

    def distances(self, vectors: Tensor) -> Tensor:
        """Return each patch's distance to each section, [images, rows, columns, sections].

        A class that has no patches is compared with the whole bank.

        Args:
            vectors: What `patch_vectors` gave.
        """
        products = vectors.to(self.offsets.dtype) @ self.offsets.T
        shared = (vectors.float() * self.centre).sum(3)
        sections = []
        for start, end in pairwise(accumulate([0, *self.section_sizes])):
            own = slice(start, end) if end > start else slice(0, len(self.offsets))
            nearest = products[..., own].topk(min(_NEIGHBOURS, own.stop - own.start))
            distances = 1 - nearest.values.float().mean(3) - shared
            sections.append(
                distances if self.spreads is None else distances / self.spreads[own][nearest.indices].mean(3)
            )
        return torch.stack(sections, dim=3)


@dataclass(frozen=True, kw_only=True)
class PatchBank:
    layer: PatchLayer
    patches: Tensor  # float16 [patches, channels], of unit length, in the order of their sections
    sections: Tensor  # [patches]: each patch's class, or 0 if the classes share one section
    owners: Tensor  # [patches]: a number that stands for the image that each patch came from
    decisive: Tensor  # bool [sections]: the classes whose strangeness counts in full
    spreads: Tensor | None = None  # float32 [patches]: see `with_spreads`; None in format 4

    @property
    def section_count(self) -> int:
        return len(self.decisive)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def fits(self, classes: int) -> bool:
        """Say whether the tensors, as a file gave them, are a bank for a model with this many `classes`."""
        if self.patches.shape[1:] != (self.layer.channels,) or not len(self.patches):
            return False
        if self.decisive.shape not in ((1,), (classes,)):
            return False
        if not self.sections.shape == self.owners.shape == self.patches.shape[:1]:
            return False
        if self.spreads is not None and self.spreads.shape != self.owners.shape:
            return False
        types = (self.patches.dtype, self.sections.dtype, self.owners.dtype, self.decisive.dtype)
        if types != (torch.float16, torch.int64, torch.int64, torch.bool):
            return False
        is_sorted = bool((self.sections.diff() >= 0).all())
        return is_sorted and int(self.sections[0]) >= 0 and int(self.sections[-1]) < self.section_count

    def section_of(self, labels: Tensor) -> Tensor:
        """Return the section of each of the class indices `labels`."""
        return labels.clamp_max(self.section_count - 1)

    def search(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "BankSearch":
        """Prepare the bank for comparing patches with it, on that `device` and in that `dtype`."""
        patches = self.patches.float()
        centre = patches.mean(0)
        spreads = None if self.spreads is None else self.spreads.to(device)
        return BankSearch((patches - centre).to(device, dtype), centre.to(device), self.section_sizes, spreads)

    @property
    def section_sizes(self) -> list[int]:
        return torch.bincount(self.sections, minlength=self.section_count).tolist()

    def without(self, owners: Tensor) -> "PatchBank":
        """Return the bank without the patches of these `owners`, unless it has no others."""
        kept = ~torch.isin(self.owners, owners)
        if kept.all() or not kept.any():
            return self
        columns = {name: tensor[kept] for name, tensor in self.tensors.items() if name != "decisive"}
        return replace(self, **columns)  # type: ignore[arg-type]

    def with_spreads(self, groups: Tensor, clusters: Tensor) -> "PatchBank":
        """Measure how far apart the patches lie around each one, where 1 is usual for its kind of image.

        Distances count relative to that, as in the local outlier factor. Edges and print differ from picture to
        picture, and would else drown a missing screw, whose place looks almost like the plain board.

        Args:
            groups: That of each patch's image, [patches].
            clusters: Likewise. Patches of cluster -1 keep a spread of 1.
        """
        spreads = torch.ones(len(self.patches))
        for cluster in clusters[clusters >= 0].unique():
            own = clusters == cluster
            if groups[own].unique().numel() < 2 or own.sum() <= _SPREAD_NEIGHBOURS:
                continue
            points = self.patches[own].float()
            cosines = (points @ points.T).masked_fill_(groups[own, None] == groups[own], -1)
            reach = nearest_distances(cosines).clamp_min(0)
            around = torch.column_stack([reach, reach[cosines.topk(_SPREAD_NEIGHBOURS).indices]]).median(1).values
            spreads[own] = (1 + around / around.mean().clamp_min(_LEAST_REACH)) / 2
        return replace(self, spreads=spreads)

    def regrouped(self, sections: Tensor, count: int) -> "PatchBank":
        """Return the bank with its patches in other `sections` [patches], of `count` in all. None is decisive."""
        return _sorted_bank(self.layer, self.patches, sections, self.owners, count)


@dataclass(frozen=True, kw_only=True)
class TrainingPatches:
    """What a bank is drawn from. Each tensor has one row for each image."""

    vectors: Tensor  # [images, rows, columns, channels]
    sections: Tensor
    owners: Tensor
    groups: Tensor

    def patches_of(self, image: Tensor) -> Tensor:
        return self.vectors[int(image)].flatten(0, 1).float()


def draw_bank(layer: PatchLayer, training: TrainingPatches, count: int, seed: int, kinds: int = 1) -> PatchBank:
    """Draw a bank, in which larger classes have more patches. Most are random, and the rest are each image's rarest.

    Args:
        layer: The layer that gave the patches.
        training: The images.
        count: The number of sections.
        seed: Decides the draw.
        kinds: How many kinds of image there are. Two get as many patches each as one alone would.
    """
    generator = torch.Generator().manual_seed(seed)
    size = min(_PATCHES * min(kinds, 2), _MOST_BYTES // (torch.float16.itemsize * layer.channels))
    least = min(_LEAST_PER_SECTION, size // count)
    picks = []
    for section in training.sections.unique():
        members = (training.sections == section).nonzero()[:, 0]
        wanted = least + (size - least * count) * len(members) // len(training.sections)
        rare = int(_RARE_SHARE * wanted)
        drawn = _evenly_drawn(members, layer, wanted - rare, generator)
        picks.append(drawn)
        common = _patches_at(training, drawn).float()
        is_taken = torch.zeros(len(training.sections), layer.rows * layer.columns, dtype=torch.bool)
        is_taken[drawn[:, 0], drawn[:, 1]] = True
        for member in members[torch.randperm(len(members), generator=generator)][:rare]:
            others = common[training.groups[drawn[:, 0]] != training.groups[member]]
            if len(others):
                rarest = _strangest(training, member, others, max(1, rare // len(members)))
                picks.append(rarest[~is_taken[member, rarest[:, 1]]])
    chosen = torch.cat(picks)
    images = chosen[:, 0]
    return _sorted_bank(layer, _patches_at(training, chosen), training.sections[images], training.owners[images], count)


def grow_bank(bank: PatchBank, taught: TrainingPatches, seed: int) -> PatchBank:
    """Add a few patches of each image: the strangest, which are what it teaches, or any if its class is new.

    Args:
        bank: It must have a section for each image already, which may be empty.
        taught: The images.
        seed: Decides the draw.
    """
    generator = torch.Generator().manual_seed(seed)
    each = max(1, min(_ADDED_PER_IMAGE, _MOST_ADDED // len(taught.sections)))
    picks = []
    for section in taught.sections.unique():
        members = (taught.sections == section).nonzero()[:, 0]
        known = bank.patches[bank.sections == section].float()
        if len(known):
            picks += [_strangest(taught, member, known, each) for member in members]
        else:
            picks.append(
                _evenly_drawn(members, bank.layer, max(_ADDED_FOR_NEW_SECTION, each * len(members)), generator)
            )
    chosen = torch.cat(picks)
    return _sorted_bank(
        bank.layer,
        torch.cat([bank.patches, _patches_at(taught, chosen).half()]),
        torch.cat([bank.sections, taught.sections[chosen[:, 0]]]),
        torch.cat([bank.owners, taught.owners[chosen[:, 0]]]),
        bank.section_count,
    )


def _evenly_drawn(images: Tensor, layer: PatchLayer, wanted: int, generator: torch.Generator) -> Tensor:
    """Return the image and the place of up to `wanted` different patches, [patches, 2]. The places take turns."""
    places = torch.randperm(layer.rows * layer.columns, generator=generator)
    turns = torch.rand(len(images), len(places), generator=generator).argsort(0)  # An order of the images by place.
    return torch.stack([images[turns.flatten()[:wanted]], places.repeat(len(images))[:wanted]], dim=1)


def _strangest(training: TrainingPatches, image: Tensor, known: Tensor, count: int) -> Tensor:
    """Return the image and the place of its patches that are farthest from the `known`, [patches, 2]."""
    distances = nearest_distances(training.patches_of(image) @ known.T)
    places = distances.topk(min(count, len(distances))).indices
    return torch.stack([image.expand_as(places), places], dim=1)


def _patches_at(training: TrainingPatches, picks: Tensor) -> Tensor:
    return training.vectors.flatten(1, 2)[picks[:, 0], picks[:, 1]]


def _sorted_bank(layer: PatchLayer, patches: Tensor, sections: Tensor, owners: Tensor, count: int) -> PatchBank:
    order = sections.argsort(stable=True)
    return PatchBank(
        layer=layer,
        patches=patches[order].half(),
        sections=sections[order],
        owners=owners[order],
        decisive=torch.zeros(count, dtype=torch.bool),
    )
