"""Random lives of one model, held against a plain dictionary of what it was told."""

import re
import shutil
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, SIDE, TINY, picture, table_of
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rlle
from rlle.checkpoints.table import CALIBRATES, FITTED, TRAINS, Role
from rlle.data.items import FileItem
from rlle.data.marks import HEADER, written_hash

LABELS = st.sampled_from(["red", "blue", "grey", "unknown"])
NOVELTIES = st.sampled_from([None, "local"])
QUICK = {"heads": 2, "head_steps": 2, "repulsion": "noise", "repulsion_images": 4}
FEW = {"false_alarm": 0.5, "coverage": 0.5}


class Life(RuleBasedStateMachine):
    weights = None

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
        self.model = self.folder / "rlle.safetensors"
        self.rng = np.random.default_rng(0)
        self.labels = {}  # By digest: what the model was last told.
        self.parts = {}
        self.files = {}
        self.protected = set()  # Enough of each first class that no lesson can leave the model without two.
        self.backbone_saw = set()
        self.steps = []
        self.made = 0
        self.was_taught = False
        self.data = None

    def new_part(self, folder, label, shots):
        """Write several pictures of one part, and return their digests."""
        self.made += 1
        digests = []
        for shot in range(shots):
            path = self.folder / folder / label / f"part{self.made}_{shot}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(COLOURS.get(label, (128, 128, 128)), self.rng).save(path)
            digests.append(FileItem(str(path), None).digest())
            self.parts[digests[-1]] = self.made
            self.files[digests[-1]] = path
        return digests

    def table_file(self, labels):
        path = self.folder / "labels.csv"
        rows = (f"{self.files[digest]},{label},{written_hash(digest)}" for digest, label in labels.items())
        path.write_text("\n".join([HEADER, *rows]))
        return path

    def teach(self, labels):
        is_news = any(self.labels.get(digest) != label for digest, label in labels.items())
        before = self.model.read_bytes()
        try:
            rlle.teach(self.table_file(labels), model=self.model)
        except rlle.InputError as error:
            assert "no image to calibrate on" in str(error) and self.model.read_bytes() == before
            return
        self.labels |= labels
        self.was_taught |= is_news
        assert self.model.read_bytes() != before or not is_news
        if self.model.read_bytes() != before:  # A label that was only confirmed is noted too.
            self.steps.append("teach")

    @initialize(kind=st.sampled_from(["out of fold", "held out", "joint"]), novelty=NOVELTIES)
    def start(self, kind, novelty):
        self.finetune(kind, novelty)

    @rule(kind=st.sampled_from(["out of fold", "held out", "joint"]), novelty=NOVELTIES)
    def finetune(self, kind, novelty):
        folder = f"train{self.made}"
        self.labels = {}
        for label in ("red", "blue"):
            for _ in range(5):
                self.labels |= dict.fromkeys(self.new_part(folder, label, 2), label)
        options = {"held out": {"holdout": 0.4}, "joint": {"mode": "joint", "epochs": 1, "holdout": 0.4}}.get(kind, {})
        network = {"backbone": TINY, "weights": self.weights, "image_size": SIDE, **QUICK}
        data = {"data": self.folder / folder, "groups": r"part(\d+)"}
        rlle.finetune(**network, **data, **options, novelty=novelty, output=self.model)
        training = table_of(self.model).having(*TRAINS)
        self.protected = {
            row.digest for label in ("red", "blue") for row in [r for r in training if r.label == label][:4]
        }
        self.backbone_saw = {row.digest for row in training} if kind == "joint" else set()
        self.steps = ["finetune"]
        self.was_taught = False
        self.data = self.folder / folder

    @rule(backbone=st.booleans(), with_data=st.booleans())
    def finetune_again(self, backbone, with_data):
        """With `--model`, and without `-o`. It keeps all, or it stops and changes nothing."""
        before = self.model.read_bytes()
        network = {"backbone": TINY, "weights": self.weights, "image_size": 2 * SIDE} if backbone else {}
        data = {"data": self.data} if with_data and any(self.data.glob("*/*")) else {}
        try:
            with chdir(self.model.parent):
                rlle.finetune(model=self.model, **network, **data, **QUICK)
        except rlle.InputError as error:
            assert re.search("can't find|can't calibrate|too few|trained on all", str(error)), error
            assert self.model.read_bytes() == before
            return
        self.backbone_saw = set() if backbone else self.backbone_saw
        self.steps.append("finetune")

    @precondition(lambda self: self.was_taught and any(row.is_a_lesson for row in table_of(self.model)))
    @rule()
    def attach_beside_it(self):
        with chdir(self.model.parent), pytest.raises(rlle.InputError, match="was taught"):
            rlle.attach(TINY, weights=self.weights, image_size=SIDE)

    @precondition(lambda self: any(self.files[digest].exists() for digest in self.labels.keys() - self.protected))
    @rule(data=st.data())
    def forget(self, data):
        at_hand = sorted(digest for digest in self.labels.keys() - self.protected if self.files[digest].exists())
        digest = data.draw(st.sampled_from(at_hand))
        try:
            rlle.teach(forget=self.files[digest], model=self.model)
        except rlle.InputError as error:
            assert "no image to calibrate on" in str(error)
            return
        assert digest[:8] not in self.model.read_bytes()
        self.files[digest].unlink()
        del self.labels[digest]
        self.backbone_saw.discard(digest)
        self.steps.append("teach")

    @rule(labels=st.lists(LABELS, min_size=1, max_size=3), shots=st.integers(1, 3))
    def teach_new_parts(self, labels, shots):
        self.teach({digest: label for label in labels for digest in self.new_part("inbox", label, shots)})

    @rule(data=st.data(), label=LABELS)
    def teach_another_shot_of_a_known_part(self, data, label):
        relative = data.draw(st.sampled_from(sorted(self.labels)))
        (digest,) = self.new_part("inbox", label, 1)
        self.parts[digest] = self.parts[relative]
        path = self.files[digest]
        self.files[digest] = path.rename(path.with_name(f"part{self.parts[relative]}_{path.name[4:]}"))
        self.teach({digest: label})

    @rule(data=st.data())
    def correct(self, data):
        free = st.sampled_from(sorted(self.labels.keys() - self.protected))
        self.teach(data.draw(st.dictionaries(free, LABELS, min_size=1, max_size=4)))

    @rule(data=st.data())
    def repeat(self, data):
        digests = data.draw(st.lists(st.sampled_from(sorted(self.labels)), min_size=1, max_size=3))
        self.teach({digest: self.labels[digest] for digest in digests})

    @rule(data=st.data(), unlabelled=st.booleans())
    def calibrate(self, data, unlabelled):
        """On new parts, and on some images that the model knows."""
        fresh = {digest: label for label in ("red", "blue") * 2 for digest in self.new_part("field", label, 1)}
        at_hand = [d for d, label in sorted(self.labels.items()) if label in COLOURS and self.files[d].exists()]
        known = data.draw(st.lists(st.sampled_from(at_hand), max_size=4)) if at_hand else []
        table = self.table_file(fresh | {digest: self.labels[digest] for digest in known})
        rlle.calibrate(table, model=self.model, unlabelled=unlabelled, **FEW)
        assert fresh.keys() <= {row.digest for row in table_of(self.model).having(*CALIBRATES, Role.STRAY)}
        self.steps.append("calibrate")

    @rule()
    def move_the_model(self):
        self.made += 1
        (self.folder / f"place{self.made}").mkdir()
        self.model = self.model.rename(self.folder / f"place{self.made}" / self.model.name)

    @precondition(lambda self: any(path.exists() for path in self.files.values()))
    @rule()
    def delete_the_images_and_the_cache(self):
        for path in self.files.values():
            path.unlink(missing_ok=True)
        shutil.rmtree("cache", ignore_errors=True)

    @invariant()
    def nothing_is_lost_or_doubled(self):
        rows = [row for row in table_of(self.model) if row.role != Role.REPULSION]
        assert max(Counter(row.digest for row in rows).values()) == 1
        told = {row.digest: "unknown" if row.role == Role.UNKNOWN else row.label for row in rows}
        assert told.items() >= self.labels.items()
        assert all(self.files[digest].parts[-3] == "field" for digest in told.keys() - self.labels.keys())
        assert all(row.features is not None for row in rows)

    @invariant()
    def no_part_is_split_and_the_backbone_saw_no_calibration_image(self):
        table = table_of(self.model)
        fitted = {self.parts[row.digest] for row in table.having(*FITTED)}
        assert fitted.isdisjoint(self.parts[row.digest] for row in table.having(Role.HELD_OUT))
        seen = {self.parts[digest] for digest in self.backbone_saw}
        assert seen.isdisjoint(self.parts[row.digest] for row in table.having(*CALIBRATES))
        named = [row for row in table if row.digest in self.labels]
        assert len({(row.group, self.parts[row.digest]) for row in named}) == len({self.parts[r.digest] for r in named})

    @invariant()
    def the_description_is_true(self):
        described = rlle.info(self.model)
        table = table_of(self.model)
        assert [step["command"] for step in described["history"]] == self.steps
        assert described["calibration"]["images"] == sum(row.sets_threshold for row in table)
        assert described["training"]["unknown"] == list(self.labels.values()).count("unknown")
        assert set(described["classes"]) == {row.label for row in table.having(*TRAINS)}


@pytest.mark.slow
def test_no_sequence_of_commands_loses_an_image_or_breaks_a_rule(task, empty_cache, tmp_path):
    Life.weights = task.weights
    with chdir(tmp_path):
        run_state_machine_as_test(
            Life, settings=settings(max_examples=14, stateful_step_count=12, phases=[Phase.generate])
        )
