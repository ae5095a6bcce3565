"""No command loses what a model was taught, unless it is told to forget it; and no file names the user's folders."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import COLOURS, ok, run, saved_backbone, table_of, tensors_of, write_classes, write_strange

import rlle
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.table import CALIBRATES, AddedBy, Role
from rlle.core.landmarks import power_normalise
from rlle.data.items import FileItem
from rlle.finetuning.lesson_groups import _clusters

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = Path("rlle.safetensors")
QUICK = ["--head-steps", 10, "--repulsion-images", 8]


def digest(path):
    return FileItem(str(path), None).digest()


def answers(path=MODEL):
    rows = (row for row in table_of(path) if row.role != Role.REPULSION)
    return {row.digest: ("unknown" if row.role == Role.UNKNOWN else row.label, row.group) for row in rows}


@pytest.fixture
def new(task, empty_cache, no_order_trial):
    """The command for a new model of `photos`, whose files are grouped by their numbers."""
    shutil.copytree(task.test, "photos")
    return ["finetune", *task.backbone, *QUICK, "--data", "photos", "--groups", r"(\d+)\.png"]


@pytest.fixture
def taught(new):
    """A model with a new class, examples of unknowns and a corrected label."""
    ok(*new)
    write_classes(Path("lesson"), {"grey": 6}, 5)
    Path("fix.csv").write_text("path,label\nphotos/red/000.png,blue\n")
    rlle.teach("lesson", "fix.csv", unknown=write_strange(Path("odd"), 4, 6))
    return answers()


def test_a_continued_model_keeps_its_lessons_groups_and_field_calibration_without_their_files(taught):
    rlle.calibrate(write_classes(Path("field"), dict.fromkeys(COLOURS, 8), 7), unlabelled=True)
    before = answers()
    field = {digest(path) for path in Path("field").glob("*/*")}
    for folder in ("lesson", "odd", "field"):
        shutil.rmtree(folder)
    model = ok("finetune", "--data", "photos", *QUICK).json["model"]
    assert answers() == before and model["classes"] == [*COLOURS, "grey"] and model["novelty"] == "guided"
    assert {row.digest for row in table_of() if row.sets_threshold} == field and model["calibration"]["labelled"]
    assert "can't find 34 of them" in run("finetune", "--data", "photos", "--mode", "joint", *QUICK).error


def test_another_backbone_gets_the_same_images_wherever_they_lie(taught, tmp_path):
    other = ["finetune", "--model", MODEL, *saved_backbone(tmp_path, "test_efficientnet"), *QUICK]
    Path("odd").rename("moved")
    error = run(*other).error
    assert "can't find 4 of them" in error and "odd/000.png" in error and "--train" in error
    model = ok(*other, "--train", "moved").json["model"]
    assert answers() == taught and "efficientnet" in model["backbone"]["architecture"]
    assert [step["command"] for step in model["history"]] == ["finetune", "teach", "finetune"]
    assert (model["training"]["taught"], model["training"]["corrected"]) == (6, 1)


def test_only_a_named_output_replaces_lessons_and_then_they_are_counted(task, new, taught):
    before = MODEL.read_bytes()
    for command in (new, ["attach", *task.backbone]):
        assert "was taught 11 images that the new model lacks" in run(*command).error
    with pytest.raises(rlle.InputError, match="was taught 11"):
        rlle.save(rlle.load())
    assert MODEL.read_bytes() == before
    assert "was taught 11 images" in ok(*new, "-o", MODEL).err
    rerun = [*new, "--unknown", "odd"]
    assert "lacks" not in ok(*rerun).err + ok(*rerun).err


def test_a_second_lesson_to_one_output_counts_the_first(new):
    ok(*new)
    first, second = (write_strange(Path(name), 2, seed) for seed, name in enumerate("ab"))
    assert "lacks" not in ok("teach", "--unknown", first, "-o", "next").err
    assert "next was taught 2 images that the new model lacks" in ok("teach", "--unknown", second, "-o", "next").err


def test_a_forgotten_image_leaves_nothing_behind(new, empty_cache):
    ok(*new[:-2], "--novelty", "local")
    gone = Path("photos/red/003.png")
    row = table_of().get(digest(gone))
    made_from_it = {each.digest for each in table_of() if each.group == row.digest}
    gone.unlink()
    result = ok("teach", "--forget", gone)
    assert result.json["taught"]["forgotten"] == 1 and "rlle.safetensors.bak still holds" in result.err
    content = MODEL.read_bytes()
    assert not any(each in content for each in (*made_from_it, row.digest[:8], row.patches[0].tobytes()))
    point = power_normalise(torch.from_numpy(row.features)[None])
    distances = [torch.dist(point, anchor) for anchor in tensors_of(MODEL)["members.0.landmarks.anchors"]]
    before = [torch.dist(point, anchor) for anchor in tensors_of(f"{MODEL}.bak")["members.0.landmarks.anchors"]]
    assert min(before) < 1e-3 < min(distances)
    assert str(gone).encode() not in (empty_cache / "whereabouts.sqlite").read_bytes()
    assert "nothing to forget" in run("teach", "--forget", write_strange(Path("never"), 1, 0)).error


def test_forgetting_a_lesson_gives_the_model_that_never_had_it(new):
    ok(*new)
    first, second = (write_strange(Path(name), 3, seed) for seed, name in enumerate("ab"))
    rlle.teach(unknown=first, output="never")
    rlle.teach(unknown=[first, second])
    rlle.teach(forget=second)
    assert answers() == answers("never")
    forgetful, never = ([row.novelty for row in rlle.score(second, model=model)] for model in (MODEL, "never"))
    assert forgetful == pytest.approx(never, rel=0.01)  # A file's features have three digits.


def test_forgetting_says_what_a_trained_backbone_still_holds_and_can_retire_a_class(new):
    ok(*new, "--mode", "joint", "--epochs", 1)
    result = ok("teach", "--forget", "photos/green")
    assert result.json["model"]["classes"] == ["blue", "red"]
    assert "The backbone trained on" in result.err and "--backbone NAME" in result.err


def test_teaching_a_class_under_another_name_renames_or_merges_it(new):
    ok(*new)
    shutil.copytree("photos/red", "rename/crimson")
    shutil.copytree("photos/green", "merge/blue")
    assert rlle.teach("rename")["model"]["classes"] == ["blue", "green", "crimson"]
    assert rlle.teach("merge")["model"]["classes"] == ["blue", "crimson"]


@pytest.mark.parametrize("novelty", ["fused", "local"])
def test_a_checkpoint_to_hand_on_scores_the_same_and_has_no_table(task, new, novelty):
    ok(*new, "--novelty", novelty)
    ok("export", "-o", "customer.safetensors")
    assert ok("score", task.strange, "--model", "customer.safetensors").rows == ok("score", task.strange).rows
    content = Path("customer.safetensors").read_bytes()
    assert b"table." not in content and not any(row.digest[:8] in content for row in table_of())
    assert rlle.info("customer.safetensors")["id"] == rlle.info()["id"]
    assert "without its table" in run("teach", "--model", "customer.safetensors", "--unknown", task.strange).error
    ok("calibrate", "--model", "customer.safetensors", "--data", task.train)


def test_a_file_names_no_folder_and_no_image(task, empty_cache, tmp_path):
    secret = tmp_path / "secret-client"
    shutil.copytree(task.test, secret / "train")
    shutil.copytree(task.train, secret / "val")
    patient = write_strange(secret / "odd", 3, 0).joinpath("000.png").rename(secret / "odd/patient-4711.png")
    flags = ["--weights", shutil.copy(task.weights, secret), "--repulsion", secret / "odd", "--unknown", patient]
    ok(
        "finetune",
        *task.backbone,
        *flags,
        *QUICK,
        "--data",
        secret / "train",
        "--val",
        secret / "val",
        "-o",
        secret / "m",
    )
    ok("finetune", "--model", secret / "m", *QUICK)
    ok("teach", "--unknown", secret / "odd", "--train", secret / "train")
    assert not any(word in MODEL.read_bytes() for word in (b"secret", b"patient", b"001.png", tmp_path.name.encode()))
    assert rlle.info()["training"]["data"] == "train"
    assert all(Path(row.path).is_file() for row in table_of() if row.role != Role.REPULSION)


@pytest.mark.parametrize("fixture", ["format-3", "format-4", "format-4-local"])
def test_an_older_file_loses_its_names_when_it_is_saved_again(task, fixture):
    old = load_checkpoint(FIXTURES / fixture / "model.safetensors")
    paths = {row.path for row in old.table if row.path}
    flags = ["--data", task.test, "--unlabelled", "-o", MODEL]
    ok("calibrate", "--model", old.file.path, *flags)
    assert paths and not any(path.encode() in MODEL.read_bytes() for path in paths)
    assert old.table.trained_on == table_of().trained_on


def test_the_label_unknown_marks_examples_in_every_command(task, new):
    write_strange(Path("photos/Unknown"), 5, 0)
    model = ok(*new).json["model"]
    assert (model["classes"], model["training"]["unknown"], model["novelty"]) == (list(COLOURS), 5, "guided")
    shutil.copytree("photos/Unknown", shutil.copytree(task.train, Path("field")) / "unknown")
    report = rlle.evaluate("field")
    assert (report["in_distribution"]["n"], report["ood"]["unknown"]["n"]) == (180, 5)
    assert "that are labelled unknown" in ok("calibrate", "--data", "field").err
    assert "Unknown" in ok(*new[:-4], "--data", "photos:exact").json["model"]["classes"]


def test_unlabelled_calibration_images_leave_the_label_sets_to_the_training_images(task):
    val = write_classes(Path("val"), dict.fromkeys(COLOURS, 8), 7)
    Path("val.txt").write_text("".join(f"{path}\n" for path in val.glob("*/*")))
    ok(*task.finetune, *QUICK, "--val", "val.txt")
    for _ in range(2):
        assert {row.added_by for row in table_of() if row.sets_threshold} == {AddedBy.CALIBRATE}
        assert len(table_of().having(*CALIBRATES)) > 190 and all(row.label_set for row in rlle.score(val))
        rlle.teach(unknown=task.strange)


def test_unlabelled_training_images_calibrate_with_their_out_of_fold_scores(task, model):
    rlle.calibrate(task.train, model=model, unlabelled=True, output=MODEL)
    old, new = (tensors_of(path)["calibration.novelty"].sort().values for path in (model, MODEL))
    torch.testing.assert_close(new, old)


def test_a_lesson_without_a_mistake_says_so(task, model):
    easy = [row.path for row in rlle.score(task.strange, model=model) if row.verdict == "unknown"]
    result = ok("teach", "--model", model, "-o", MODEL, *(f"--unknown={path}" for path in easy))
    assert result.json["taught"]["mistakes"] == 0 and "had every image of this lesson right" in result.err


def test_saving_a_loaded_network_keeps_its_own_predictions(task):
    ok("attach", *task.backbone)
    rlle.save(rlle.load(), "again")
    assert rlle.info("again")["keeps_layer"]


def test_thousands_of_like_frames_are_one_group():
    features = torch.cat([torch.ones(1500, 8), -torch.ones(1, 8)]) + 1e-3 * torch.randn(1501, 8)
    assert sorted(map(len, _clusters(features, reach=0.1))) == [1, 1500]


def test_the_whole_training_folder_does_not_undo_corrections_but_a_named_image_does(taught):
    rlle.teach(unknown="photos/green/001.png")
    before = answers()
    write_classes(Path("more"), {"red": 1}, 11)
    added = shutil.copy("more/red/000.png", "photos/red/100.png")
    assert "2 images keep the label" in ok("teach", "photos").err
    assert {key: value for key, value in answers().items() if key != digest(added)} == before
    Path("fix.csv").write_text("path,label\nphotos/red/000.png,red\n")
    assert rlle.teach("fix.csv")["taught"]["corrected"] == 1


def test_lessons_on_calibration_images_outlive_a_rerun_and_their_strays_never_train(task, new):
    val = write_classes(Path("val"), dict.fromkeys(COLOURS, 10), 7)
    stray = shutil.copy(task.strange / "000.png", val / "red/odd.png")
    assert stray.as_posix() in ok(*new[:-2], "--val", val).json["strays"]
    Path("fix.csv").write_text("path,label\nval/red/000.png,blue\nval/red/001.png,unknown\n")
    rlle.teach("fix.csv")
    for flags in (["--data", "photos", "--val", val], ["--model", MODEL]):
        ok("finetune", *QUICK, *flags)
        assert [answers()[digest(f"val/red/00{number}.png")][0] for number in (0, 1)] == ["blue", "unknown"]
    assert table_of().get(digest(stray)) is None


def test_new_heads_learn_their_labels_although_a_kept_network_was_taught_images_without(task, empty_cache):
    ok("finetune", *task.backbone, *QUICK, "--data", task.test, "--classes", class_list(), "--holdout", 0.6)
    assert rlle.info()["keeps_layer"]
    rlle.teach(write_classes(Path("lesson"), {"red": 2}, 5))
    result = ok("finetune", "--model", MODEL, "--new-heads", "--head-steps", 200, "--head-lr", 0.01, "-o", "new")
    assert "Leaving out 2 images that the model has no label for" in result.err
    assert rlle.evaluate(task.train, model="new")["in_distribution"]["accuracy"] > 0.9


def class_list():
    Path("classes.txt").write_text("\n".join(COLOURS))
    return "classes.txt"


def test_forgetting_a_file_spares_an_earlier_one_of_that_name(task, new):
    ok(*new)
    for number in (0, 1):
        rlle.teach(unknown=shutil.copy(task.strange / f"00{number}.png", "latest.png"))
    assert rlle.teach(forget="latest.png")["taught"]["forgotten"] == 1
    assert [row.digest for row in table_of().having(Role.UNKNOWN)] == [digest(task.strange / "000.png")]


def test_good_parts_in_a_folder_of_another_name_stay_one_class(task, empty_cache):
    ok("finetune", *task.backbone, *QUICK, "--novelty", "local", "--data", task.train / "red")
    rlle.teach(write_classes(Path("lesson"), {"red": 2, "blue": 8}, 5))
    shutil.copytree(task.train / "red", "second-try")
    assert sorted(ok("finetune", *QUICK, "--data", "second-try").json["model"]["classes"]) == ["blue", "red"]


def test_a_taught_model_that_cannot_be_loaded_is_not_replaced_unasked(new, taught):
    content = bytearray(MODEL.read_bytes())
    content[-1] ^= 1
    MODEL.write_bytes(content)
    assert "It may hold lessons" in run(*new).error and MODEL.read_bytes() == content
    ok(*new, "-o", MODEL)


def test_a_model_of_a_later_release_is_not_replaced_unasked(new, taught):
    content = MODEL.read_bytes().replace(rb"\"format\": 5", rb"\"format\": 6")
    MODEL.write_bytes(content)
    error = run(*new).error
    assert "format 6" in error and "It may hold lessons" in error and MODEL.read_bytes() == content
    ok(*new, "-o", MODEL)
