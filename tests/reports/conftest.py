"""The evaluations that the tests of the report and of its page share."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import COLOURS, ok, picture, write_strange

import rlle


@pytest.fixture(scope="session")
def full(task, model, tmp_path_factory):
    """The folder and the report of an evaluation with everything in it."""
    folder, rng = tmp_path_factory.mktemp("full"), np.random.default_rng(0)
    (folder / "between").mkdir()
    for number in range(15):
        picture(np.mean([COLOURS["red"], COLOURS["green"]], 0), rng).save(folder / f"between/{number}.png")
    return folder, rlle.evaluate(
        task.test,
        model=model,
        ood={"odd": task.strange},
        against=model,
        baselines="all",
        train=task.train,
        ambiguous=folder / "between",
        corruptions=True,
        corruption_images=6,
        html=folder / "page.html",
        plots=folder / "plots",
        device="cpu",
        precision="fp32",
    )


def write_shades(folder, counts, seed):
    """Greys that overlap, so that the model makes mistakes. The two defects look almost like good parts."""
    shades = {"good": (100, 100, 100), "worn": (126, 126, 126), "dent": (101, 100, 99), "v1.stain": (99, 100, 101)}
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            picture(shades[name] + rng.normal(0, 5, 3), rng, (32, 32)).save(folder / name / f"part{number}.bmp")
    return folder


@pytest.fixture(scope="session")
def line(task, tmp_path_factory):
    """An inspection line whose model saw five images of each defect. Of its ten unknowns, six look like good parts."""
    root = tmp_path_factory.mktemp("line")
    train = write_shades(root / "train", {"good": 250, "worn": 250, "dent": 5, "v1.stain": 5}, seed=0)
    test = write_shades(root / "test", {"good": 60, "worn": 60, "dent": 36, "v1.stain": 8}, seed=1)
    unknown = write_shades(root / "new", {"good": 6}, seed=2)
    write_strange(unknown / "strange", 4, seed=5)
    model = root / "model.safetensors"
    running = {"device": "cpu", "precision": "fp32"}
    with pytest.MonkeyPatch.context() as patch:  # Or the rare defects would be in every label set, and nothing ok.
        patch.setattr("rlle.finetuning.calibration._prevalence", lambda *_: None)
        trained = ok(*task.without_data, "--data", train, "--head-lr", 0.01, "--precision", "fp32", "-o", model)
    outputs = {"html": root / "page.html", "rows": root / "rows.jsonl"}
    report = rlle.evaluate(test, ood=unknown, model=model, **outputs, **running)
    return SimpleNamespace(model=model, test=test, unknown=unknown, trained=trained, report=report, **outputs)
