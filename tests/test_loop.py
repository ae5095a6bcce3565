"""A model's life in production, from its first unknowns to its successor."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from helpers import encode, ok, picture
from selenium.webdriver import Keys
from server_helpers import served, until

import rlle

YELLOW = (230, 220, 40)


@pytest.mark.slow
def test_serve_keep_review_teach_compare_and_replace_without_a_failed_request(page, task, monkeypatch):
    monkeypatch.setattr("rlle.server.reloading.PATIENCE_SECONDS", 60)  # However busy this machine is.
    shutil.copytree(task.train, "photos")
    ok(*task.without_data, "--data", "photos", "--head-steps", 600, "--head-lr", 0.01)
    shutil.rmtree("photos")  # From here on, the model file is all there is.
    live = Path("rlle.safetensors").resolve()
    inbox = Path("inbox").resolve()
    old_id = rlle.info(live)["id"]
    rng = np.random.default_rng(0)
    *yellows, fresh_yellow = (encode(picture(YELLOW, rng)) for _ in range(25))
    blue = (task.test / "blue/000.png").read_bytes()
    traffic = []
    done = threading.Event()

    with served(model=live, keep=inbox, reload=True) as client, ThreadPoolExecutor(1) as pool:

        def send_all_along():
            while not done.wait(0.05):
                traffic.append(client.post(blue))

        sending = pool.submit(send_all_along)
        try:
            until(lambda: traffic)
            rows = client.post(files=[("files", ("camera.png", image)) for image in yellows]).json()
            assert {row["verdict"] for row in rows} == {"unknown"}
            assert sorted(path.read_bytes() for path in inbox.iterdir()) == sorted(yellows)

            shutil.copytree(inbox, "laptop/inbox")
            shutil.copy(live, "laptop")
            with chdir("laptop"):
                monkeypatch.setenv("RLLE_CACHE", str(Path("cache").resolve()))
                ok("review", "inbox/")
                page.open("review.html")
                for _ in page.all("article"):
                    page.press("n", "yellow", Keys.ENTER * 2)
                page.download(page.find("#save").click).replace("labels.csv")
                ok("teach", "labels.csv", "-o", "next.safetensors")
                models = ["--model", "next.safetensors", "--against", "rlle.safetensors"]
                ok("evaluate", *models, "--data", task.test, "--require", "change.accuracy.value>=0")
            new_id = rlle.info("laptop/next.safetensors")["id"]

            before = client.post(fresh_yellow)
            Path("laptop/next.safetensors").replace(live)
            after = client.post(fresh_yellow)
            until(lambda: sending.done() or traffic[-1].headers["X-Model-Id"] == new_id)
        finally:
            done.set()
        sending.result()

    assert (before.headers["X-Model-Id"], before.json()[0]["verdict"]) == (old_id, "unknown")
    assert (after.headers["X-Model-Id"], after.json()[0]["verdict"]) == (new_id, "ok")
    assert after.json()[0]["label"] == "yellow"
    assert {(answer.status_code, answer.json()[0]["label"]) for answer in traffic} == {(200, "blue")}
    authors = [answer.headers["X-Model-Id"] for answer in traffic]
    assert [author for author, _ in itertools.groupby(authors)] == [old_id, new_id]
