import logging
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from server_helpers import until

import rlle
from rlle.server import app, reloading, served

LIVE = Path("live.safetensors")


@pytest.fixture(autouse=True)
def _live_file(model, monkeypatch, _isolated):
    shutil.copy(model, LIVE)
    monkeypatch.setattr(reloading, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(app, "TEND_SECONDS", 0.02)


@pytest.fixture
def old(model):
    return rlle.info(model)["id"], {"blue"}


@pytest.fixture
def new(other_model):
    return rlle.info(other_model)["id"], {"other blue"}


def replace_with(path):
    Path(shutil.copy(path, "next.safetensors")).replace(LIVE)


def author(answer):
    assert answer.ok
    return answer.headers["X-Model-Id"], {row["label"] for row in answer.json()}


def test_the_next_answer_comes_from_the_new_model_and_the_old_one_is_freed(
    serve, other_model, files, old, new, monkeypatch
):
    loaded = []

    def watched(**options):
        scorer = rlle.Scorer(**options)
        loaded.append(weakref.ref(scorer))
        return scorer

    monkeypatch.setattr(served, "Scorer", watched)
    with serve(model=LIVE, reload=True) as client:
        assert author(client.form(files[:3])) == old
        replace_with(other_model)
        assert author(client.form(files[:3])) == new
        info = client.get("/info").json()
        assert (info["id"], info["classes"][0], info["reload"]) == (new[0], "other blue", {"error": None})
        assert client.metric("rlle_reloads_total", outcome="loaded") == 1
        until(lambda: [scorer() is None for scorer in loaded] == [True, False])


def test_without_the_flag_the_first_model_stays(serve, other_model, files, old):
    with serve(model=LIVE) as client:
        shutil.copy(other_model, LIVE)
        assert author(client.form(files[:1])) == old


def test_a_running_request_ends_with_the_model_that_it_began_with(serve, other_model, files, old, new, monkeypatch):
    begun, free = threading.Event(), threading.Event()
    decode = rlle.data.items.decode_cheaply

    def held(data, decoding, name):
        if name == str(files[7]):
            begun.set()
            assert free.wait(60)
        return decode(data, decoding, name)

    monkeypatch.setattr("rlle.data.items.decode_cheaply", held)
    with serve(model=LIVE, reload=True, batch_size=2) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(client.form, files[:12])
        assert begun.wait(60)
        replace_with(other_model)
        assert author(client.form(files[:1])) == new
        free.set()
        assert author(running.result()) == old


def test_the_old_model_answers_while_a_slow_one_loads(serve, other_model, files, old, new, monkeypatch):
    free = threading.Event()
    monkeypatch.setattr(reloading, "PATIENCE_SECONDS", 0.05)
    with serve(model=LIVE, reload=True) as client:
        monkeypatch.setattr(served, "Scorer", lambda **options: free.wait(60) and rlle.Scorer(**options))
        replace_with(other_model)
        assert author(client.form(files[:1])) == old
        free.set()
        until(lambda: client.get("/info").json()["id"] == new[0])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-5000] + bytes(5000), "checksum"),
        (lambda data: b"", "not an rlle checkpoint"),
        (None, "no checkpoint"),
    ],
    ids=["half written", "corrupt", "empty", "deleted"],
)
def test_a_damaged_file_leaves_the_old_model_serving_and_says_so(
    serve, other_model, files, old, new, caplog, damage, reason
):
    with serve(model=LIVE, reload=True) as client, caplog.at_level(logging.WARNING, "rlle"):
        if damage:
            LIVE.write_bytes(damage(other_model.read_bytes()))
        else:
            LIVE.unlink()
        assert author(client.form(files[:1])) == author(client.form(files[:1])) == old
        assert reason in client.get("/info").json()["reload"]["error"]
        assert client.get("/health").ok
        assert client.metric("rlle_reloads_total", outcome="failed") >= 1
        assert sum(reason in message and f"serving the model {old[0]}" in message for message in caplog.messages) == 1
        LIVE.write_bytes(other_model.read_bytes())
        assert author(client.form(files[:1])) == new
        assert client.get("/info").json()["reload"]["error"] is None


def test_a_model_without_verdicts_does_not_replace_one_with_them(serve, other_model, files, old):
    rlle.save(rlle.load(other_model), "uncalibrated.safetensors")
    with serve(model=LIVE, reload=True) as client:
        replace_with("uncalibrated.safetensors")
        assert author(client.form(files[:1])) == old
        assert "not calibrated" in client.get("/info").json()["reload"]["error"]


def test_the_same_model_again_keeps_the_drift_window_and_another_starts_anew(serve, model, other_model, files):
    with serve(model=LIVE, reload=True) as client:
        client.form(files[:20])
        replace_with(model)
        client.form(files[:20])
        assert client.get("/info").json()["drift"]["n"] == 40
        replace_with(other_model)
        client.form(files[:20])
        assert client.get("/info").json()["drift"]["n"] == 20


def test_a_link_that_points_elsewhere_is_noticed_without_a_request(serve, model, other_model, new):
    Path("link").symlink_to(model)
    with serve(model="link", reload=True) as client:
        Path("next").symlink_to(other_model)
        Path("next").replace("link")
        until(lambda: client.get("/info").json()["id"] == new[0])
