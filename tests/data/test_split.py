import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import ok, write_classes
from PIL import Image

from rlle.data.split import hold_out
from rlle.workflows import finetune


@pytest.mark.parametrize("seed", range(100))
def test_copies_stay_together_every_class_trains_and_order_does_not_matter(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(2, 300))
    labels = rng.zipf(1.5, count).clip(max=12).tolist()
    # Mostly copies within a class, and now and then one picture filed under two.
    groups = [f"{label if rng.random() < 0.95 else 0} {rng.integers(count)}".encode() for label in labels]
    held = hold_out(groups, labels, 0.2, seed)
    assert not {groups[i] for i in np.flatnonzero(held)} & {groups[i] for i in np.flatnonzero(~held)}
    assert {labels[i] for i in np.flatnonzero(~held)} == set(labels)
    assert abs(held.sum() - 0.2 * count) <= 3
    order = rng.permutation(count)
    assert (hold_out([groups[i] for i in order], [labels[i] for i in order], 0.2, seed) == held[order]).all()


def test_each_class_gives_its_share_and_the_seed_picks_the_images():
    labels = [0] * 100 + [1] * 40 + [2] * 20
    groups = [bytes([number]) for number in range(160)]
    first, second = (hold_out(groups, labels, 0.15, seed) for seed in (0, 1))
    assert Counter(np.array(labels)[first].tolist()) == {0: 15, 1: 6, 2: 3}
    assert (first != second).any()


def test_files_copied_or_saved_again_never_straddle_the_split(task, monkeypatch):
    for path in sorted(write_classes(Path("d"), {"red": 30, "blue": 30}, 0).glob("*/*.png")):
        shutil.copy(path, path.with_suffix(".copy.png"))
        Image.open(path).save(path.with_suffix(".jpg"), quality=97, subsampling=0)
    seen = []
    gather = finetune.gather
    monkeypatch.setattr(finetune, "gather", lambda *arguments: seen.append(gather(*arguments)) or seen[0])
    ok(*task.finetune, "--data", "d")
    training, held_out = (
        {item.path.split(".")[0] for item in part.items} for part in (seen[0].training, seen[0].held_out)
    )
    assert len(held_out) == 9 and not training & held_out
