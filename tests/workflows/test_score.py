import csv
import io
import json
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COMMAND, ok, run, tensors_of, tiny_network
from PIL import Image
from rich.cells import cell_len
from scipy.special import softmax
from scipy.stats import entropy

import rlle

FIELDS = [
    *("path", "label", "confidence", "total", "aleatoric", "epistemic", "novelty"),
    *("p_value", "label_set", "verdict", "error"),
]


def inputs_of(classifier, rows):
    return torch.stack([classifier.preprocess(Image.open(row["path"])) for row in rows])


def test_every_field_follows_from_the_plain_module_and_the_stored_calibration(task, model):
    rows = ok("score", task.test, task.strange, "--model", model, "--false-alarm", 0.1, "--coverage", 0.9).rows
    classifier, stored = rlle.load(model), tensors_of(model)
    heads = softmax(classifier(inputs_of(classifier, rows)).detach().double().numpy(), axis=2)
    tempered = softmax(np.log(heads.mean(1)) / rlle.info(model)["calibration"]["temperature"], axis=1)
    limit = sorted(stored["calibration.nonconformity"].tolist())[162]  # The 163rd of 180: 181 * 0.9, rounded up.
    for row, each, mean in zip(rows, heads, tempered, strict=True):
        assert list(row) == FIELDS
        assert (row["label"], row["error"]) == (classifier.classes[mean.argmax()], None)
        assert row["confidence"] == pytest.approx(mean.max(), abs=1e-4)
        assert row["total"] == pytest.approx(entropy(each.mean(0)), abs=1e-4)
        assert row["aleatoric"] == pytest.approx(entropy(each, axis=1).mean(), abs=1e-4)
        assert row["total"] == row["aleatoric"] + row["epistemic"]
        assert row["p_value"] == (1 + (stored["calibration.novelty"] >= row["novelty"]).sum().item()) / 181
        assert row["label_set"] == [
            classifier.classes[k] for k in np.argsort(-mean) if 1 - mean[k] <= limit or k == mean.argmax()
        ]
        assert row["verdict"] == (
            "unknown" if row["p_value"] <= 0.1 else "ok" if len(row["label_set"]) == 1 else "ambiguous"
        )
    assert [row["verdict"] for row in rows[36:]].count("unknown") >= 18


def test_an_attached_model_keeps_its_predictions_and_says_what_is_missing(task):
    ok("attach", *task.backbone)
    result = ok("score", task.test, task.strange)
    assert "heads are not trained" in result.err
    confidence, index = tiny_network()(inputs_of(rlle.load(), result.rows)).softmax(1).max(1)
    assert [row["label"] for row in result.rows] == [str(each) for each in index.tolist()]
    assert [row["confidence"] for row in result.rows] == pytest.approx(confidence.tolist(), abs=1e-5)
    assert all(
        row["epistemic"] > 0 and row["p_value"] is row["label_set"] is row["verdict"] is None for row in result.rows
    )


def test_a_score_does_not_depend_on_its_batch(task, model):
    alone, together = (ok("score", task.test, "--model", model, "--batch-size", size).rows for size in (1, 36))
    for field in ("confidence", "epistemic"):
        assert [row[field] for row in alone] == pytest.approx([row[field] for row in together], rel=1e-3)


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_a_broken_file_gets_its_own_row_and_shifts_no_other(task, model, batch_size):
    shutil.copytree(task.strange, "d")
    clean = ok("score", "d", "--model", model).rows
    for name in ("002", "003", "019"):
        Path(f"d/{name}.png").write_bytes(b"<html>")
    result = run("score", "d", "--model", model, "--batch-size", batch_size, expect=3)
    for row, before in zip(result.rows, clean, strict=True):
        if Path(row["path"]).stem in ("002", "003", "019"):
            assert row == dict.fromkeys(FIELDS) | {
                "path": before["path"],
                "error": "not an image in a supported format",
            }
            assert row["path"] in result.err
        else:
            assert row["epistemic"] == pytest.approx(before["epistemic"], rel=1e-3)
    ok("score", "d", "--model", model, "--skip-unreadable")


def test_csv_and_files_hold_the_same_rows(task, model):
    command = ["score", task.test, "--model", model, "--top-k", 2]
    rows = ok(*command).rows
    assert [entry["label"] for entry in rows[0]["top_k"]][:1] == [rows[0]["label"]] and len(rows[0]["top_k"]) == 2
    text = ok(*command, "--format", "csv").out
    for cells, row in zip(csv.DictReader(io.StringIO(text)), rows, strict=True):
        assert list(cells) == [*FIELDS, "top_k"]
        assert (float(cells["epistemic"]), json.loads(cells["label_set"])) == (row["epistemic"], row["label_set"])
    assert ok(*command, "-o", "out.csv").out == ok(*command, "-o", "out.jsonl").out == ""
    assert Path("out.csv").read_bytes() == text.encode()
    assert [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()] == rows


def test_a_terminal_gets_a_coloured_table_and_a_pipe_no_colour(task, model):
    first = ok("score", task.test, "--model", model).rows[0]
    plain = ok("score", task.test, "--model", model, "--format", "table")
    header, line, *_ = plain.out.splitlines()
    assert header.split() == ["verdict", "label", "confidence", "aleatoric", "epistemic", "p_value", "path"]
    assert line.split()[:3] == [first["verdict"], first["label"], f"{first['confidence']:.3f}"]
    assert "\x1b" not in plain.out + plain.err
    assert "\x1b[32mok" in ok("score", task.test, "--model", model, terminal=True).out


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_a_table_keeps_one_line_for_each_image(task, model, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("NO_COLOR", "1")
    folder = shutil.copytree(task.strange, Path("a-long-name-" * 9, "漢字" * 9))
    (folder / "019.png").write_bytes(b"")
    lines = run("score", folder, "--model", model, "--top-k", 3, terminal=True, expect=3).out.splitlines()
    assert len(lines) == 21 and max(map(cell_len, lines)) == columns
    assert all(f"{number:03}.png" in line for number, line in enumerate(lines[1:])) and "is empty" in lines[-1]


def test_names_stay_text_in_tables_messages_and_spreadsheets(task):
    Path("classes.json").write_text(json.dumps(["=1+1", "@SUM(A1)", "+cmd|[bold]\x1b[2J"]))
    assert "[bold]\\x1b[2J" in ok("attach", *task.backbone, "--classes", "classes.json").err
    shutil.copy(task.strange / "000.png", "=a.png")
    Path("\x1b[31m[red]\n.png").touch()
    table = run("score", "*.png", "--format", "table", expect=3)
    assert "\x1b" not in table.out + table.err and len(table.out.splitlines()) == 3
    assert "\\x1b[31m[red]\\n.png" in table.out and "\\x1b[31m[red]\\n.png" in table.err
    _, cells = csv.DictReader(io.StringIO(run("score", "*.png", "--format", "csv").out))
    assert cells["path"] == "./=a.png" and cells["label"].startswith("'")


@pytest.mark.slow
def test_rows_stream_while_the_pipe_is_open_and_a_closed_reader_ends_quietly(task, model):
    path = f"{task.strange / '000.png'}\n".encode()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "score", "-", "--model", model], bufsize=0, **pipes) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        process.stdin.write(path)
        first = process.stdout.readline()
        process.stdout.close()
        process.stdin.write(path * 3)
        code, errors = process.wait(), process.stderr.read()
        watchdog.cancel()
    assert json.loads(first)["verdict"] == "unknown"
    assert (code, errors) == (0, b"")


def test_the_python_api_checks_its_arguments_at_once_and_gives_the_same_rows(task, model):
    with pytest.raises(rlle.InputError, match="nowhere"):
        rlle.score("nowhere", model=model)
    assert [row.to_dict() for row in rlle.score(task.test, model=model)] == ok(
        "score", task.test, "--model", model
    ).rows


@pytest.mark.parametrize("shards", [1, 3, 40])
def test_the_shards_union_is_the_unsharded_output(task, model, shards):
    whole = ok("score", task.test, "--model", model).rows
    for index in (0, 1, 2, 39)[: min(shards, 4)]:
        part = ok("score", task.test, "--model", model, "--shard", f"{index}/{shards}", "--batch-size", 3 + index).rows
        expected = whole[index::shards]
        assert [(row["path"], row["verdict"]) for row in part] == [(row["path"], row["verdict"]) for row in expected]
        assert [row["novelty"] for row in part] == pytest.approx([row["novelty"] for row in expected], abs=5e-3)


@pytest.mark.parametrize("shard", ["3/3", "-1/3", "1", "0/0", "a/b", "1/2/3", "0.5/2", f"0/{10**20}"])
def test_a_bad_shard_is_refused(task, model, shard):
    assert "I from 0 to N - 1" in run("score", task.test, "--model", model, f"--shard={shard}").error


def test_a_resolution_shrinks_larger_images_first_and_finetune_stores_it(task, model):
    Path("small").mkdir()
    for path in sorted(task.strange.iterdir()):
        Image.open(path).resize((6, 6), Image.Resampling.BICUBIC).save(f"small/{path.name}")

    def novelty(*words):
        return [row["novelty"] for row in ok("score", *words).rows]

    expected = novelty("small", "--model", model)
    assert (
        novelty(task.strange, "--model", model, "--resolution", 6)
        == expected
        != novelty(task.strange, "--model", model)
    )
    assert novelty("small", "--model", model, "--resolution", 20) == expected
    described = ok(*task.finetune, "--resolution", 6).json["model"]
    assert (described["format"], described["preprocessing"]["resolution"]) == (5, 6)
    assert novelty(task.strange) == novelty("small")
    assert rlle.load().preprocessing.finest_side == 6  # Where corruptions are drawn, or shrinking would undo them.
