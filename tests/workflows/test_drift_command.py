"""`drift`."""

from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, ok, run, write_classes

import rlle


def test_drift_tells_unfamiliar_images_from_another_class_mix(task, model):
    ok(
        "calibrate",
        "--model",
        model,
        "--data",
        write_classes(Path("held"), dict.fromkeys(COLOURS, 40), 7),
        "-o",
        "rlle.safetensors",
    )
    same = ok("drift", task.test).json
    assert not same["drift"] and not same["class_mix"]["changed"] and same["n"] == 36

    reds = ok("drift", write_classes(Path("reds"), {"red": 40}, 8))
    assert not reds.json["drift"] and reds.json["class_mix"]["changed"] and "red 33% to 100%" in reds.err
    assert reds.json["class_mix"]["effect_size"] == pytest.approx(2 / 3)

    Path("broken.png").write_bytes(b"")
    mixed = run("drift", task.test, task.strange, "broken.png", expect=1).json
    assert mixed["drift"] and mixed["p_value"] < 0.01 and mixed["effect_size"] > 0.15 and len(mixed["unreadable"]) == 1
    assert mixed["unknown"] == np.mean([row.verdict == "unknown" for row in rlle.score(task.test, task.strange)])
    assert "too small to show drift" in run("drift", task.strange / "000.png", "--level", 0.01).error
    assert "No readable images" in run("drift", "broken.png").error
