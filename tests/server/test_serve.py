import base64
import http.client
import json
import logging
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import encode, ok, run
from PIL import Image
from server_helpers import Client, assert_same_rows, until

import rlle
from rlle.inference.backends.pytorch import TorchBackend
from rlle.server import batching


def test_rows_are_those_of_score_with_its_options(serve, model, files):
    expected = ok("score", *files, "--model", model, "--top-k", 2, "--false-alarm", 0.2, "--per-class").rows
    with serve(top_k=2, false_alarm=0.2, per_class=True) as client:
        assert client.get("/health").json() == {"status": "ok"}
        assert client.form(files).json() == expected


def test_a_body_is_an_image_whatever_its_type_and_never_a_path(serve, model, files):
    (expected,) = ok("score", files[0], "--model", model).rows
    with serve() as client:
        for kind in (None, "image/png", "application/x-www-form-urlencoded", "application/json"):
            assert client.post(files[0].read_bytes(), headers={"Content-Type": kind}).json() == [
                expected | {"path": "#0"}
            ]
        assert client.post(iter([files[0].read_bytes()])).json() == [expected | {"path": "#0"}]
        for text in (str(files[0]), json.dumps({"path": str(files[0])}), f"{client.url}/score"):
            assert client.post(text).json()[0]["error"] == "not an image in a supported format"
        assert client.post(files={"files": (str(files[0]), b"")}).json()[0]["error"] == "the file is empty"


def test_a_bad_image_gets_an_error_row_and_shifts_no_other(serve, model, files):
    parts = {"猫 1.png": files[0].read_bytes(), "cut.png": files[1].read_bytes()[:900], "z.png": files[-1].read_bytes()}
    for name, content in parts.items():
        Path(name).write_bytes(content)
    expected = run("score", *parts, "--model", model, "--top-k", 1, expect=3).rows
    with serve(top_k=1) as client:
        assert client.form(map(Path, parts)).json() == expected and expected[1]["error"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_manuals_requests_work_and_its_tables_name_every_metric(serve, model, files):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    shutil.copy(files[0], "photo.png")
    Path("broken.png").write_text("Not an image.")
    expected = run("score", "photo.png", "broken.png", "--model", model, expect=3).rows
    with serve() as client:
        lines = re.findall(r"^curl (.*)", page.replace("http://127.0.0.1:8000", client.url), re.MULTILINE)
        one, two, info, metrics = (
            subprocess.check_output(["curl", "-q", "-sf", "--noproxy", "*", *line.split()], text=True) for line in lines
        )
    assert json.loads(one) == [expected[0] | {"path": "#0"}] and json.loads(two) == expected
    assert all(f"`{key}`" in page for key in json.loads(info)["limits"])
    assert set(re.findall(r"TYPE (rlle_\w+)(?<!_created) ", metrics)) == set(re.findall(r"`(rlle_\w+)", page))


def test_a_wrong_form_is_explained(serve, files):
    with serve() as client:
        for reason, options in {
            "'file' is not known": {"files": {"file": ("a.png", b"x")}},
            "holds text": {"files": {"files": (None, str(files[0]))}},
            "Missing boundary": {"body": b"x", "headers": {"Content-Type": "multipart/form-data"}},
            "Invalid multipart": {"body": b"xxxxxx", "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            "is empty": {"body": b"--b--\r\n", "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            "ends before": {
                "body": b"".join(
                    b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\nimage\r\n' for _ in "12"
                ),
                "headers": {"Content-Type": "multipart/form-data; boundary=b"},
            },
        }.items():
            answer = client.post(**options)
            assert answer.status_code == 400 and reason in answer.json()["detail"]


def test_requests_share_a_batch_and_a_full_queue_gets_503_at_once(serve, model, files, backbone):
    some = files[::9]
    expected = ok("score", *some, "--model", model).rows
    with serve(max_queue=len(some), device="cpu") as client, ThreadPoolExecutor(len(some)) as pool:
        backbone.free.clear()
        backbone.passes.clear()
        answers = [pool.submit(client.form, some[:1])]
        until(lambda: backbone.passes)
        answers += [pool.submit(client.form, [path]) for path in some[1:]]
        until(lambda: client.metric("rlle_queue_images") == len(some))
        with client.announce(100) as connection:
            refusal = connection.getresponse()
            assert (refusal.status, refusal.getheader("Retry-After")) == (503, "1")
        assert client.get("/health").ok and client.get("/info").ok
        backbone.free.set()
        assert_same_rows([answer.result().json()[0] for answer in answers], expected)
        assert [size for size, _ in backbone.passes] == [1, len(some) - 1]
        assert client.form(some).ok and client.metric("rlle_requests_total", status="503") == 1


def test_a_lone_batch_gets_all_the_threads_and_full_ones_run_side_by_side(serve, files, backbone, four_threads):
    with serve(batch_size=4) as client, ThreadPoolExecutor(1) as pool:
        backbone.passes.clear()
        client.form(files[:3])
        assert backbone.passes == [(3, 4)]
        backbone.free.clear()
        answer = pool.submit(client.form, files[:8])
        until(lambda: len(backbone.passes) == 3)
        backbone.free.set()
        assert backbone.passes[1:] == [(4, 2), (4, 2)]
        assert [row["path"] for row in answer.result().json()] == list(map(str, files[:8]))


def test_clients_that_come_back_one_by_one_still_share_a_batch(serve, files, backbone, monkeypatch):
    now = [0.0]  # A clock that moves only during a pass.
    monkeypatch.setattr(batching, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with serve(batch_size=4) as client, ThreadPoolExecutor(3) as pool:
        backbone.passes.clear()
        backbone.free.clear()
        first = pool.submit(client.form, files[:3])
        until(lambda: backbone.passes)
        now[0] = 1
        backbone.free.set()
        first.result()
        answers = []
        for path in files[:3]:
            until(lambda: client.metric("rlle_queue_images") == len(answers))
            answers.append(pool.submit(client.form, [path]))
        assert all(answer.result().ok for answer in answers)
        late = pool.submit(client.form, files[:1])
        now[0] = 2  # The other two never come.
        assert late.result().ok and [size for size, _ in backbone.passes] == [3, 3, 1]


def test_after_a_batch_an_image_that_is_being_decoded_is_awaited_beyond_the_pause(serve, files, backbone, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(batching, "time", SimpleNamespace(monotonic=lambda: now[0]))
    begun, free = threading.Event(), threading.Event()
    decode = rlle.data.items.decode_cheaply

    def held(data, decoding, name):
        if name == str(files[1]):
            begun.set()
            assert free.wait(60)
        return decode(data, decoding, name)

    monkeypatch.setattr("rlle.data.items.decode_cheaply", held)
    with serve() as client, ThreadPoolExecutor(2) as pool:
        backbone.passes.clear()
        backbone.free.clear()
        first = pool.submit(client.form, files[:1])
        until(lambda: backbone.passes)
        now[0] = 1
        backbone.free.set()
        first.result()
        now[0] = 1.1
        slow = pool.submit(client.form, files[1:2])
        assert begun.wait(60)
        quick = pool.submit(client.form, files[2:3])
        assert not wait([quick], 0.1).done
        free.set()
        assert slow.result().ok and quick.result().ok
    assert [size for size, _ in backbone.passes] == [1, 2]


def test_a_failure_on_one_image_fails_only_its_request(serve, files, backbone, monkeypatch, caplog):
    decode = rlle.data.items.decode_cheaply

    def short_of_memory(data, *rest):
        if data == files[-1].read_bytes():
            raise MemoryError
        return decode(data, *rest)

    monkeypatch.setattr("rlle.data.items.decode_cheaply", short_of_memory)
    with serve() as client, ThreadPoolExecutor(3) as pool, caplog.at_level(logging.WARNING, "rlle"):
        backbone.passes.clear()
        backbone.free.clear()
        answers = [pool.submit(client.form, files[:1])]
        until(lambda: backbone.passes)
        answers += [pool.submit(client.form, files[-1:]), pool.submit(client.form, files[:2])]
        until(lambda: answers[1].done())
        backbone.free.set()
        assert [answer.result().status_code for answer in answers] == [200, 500, 200]
    assert caplog.messages == ["A request failed: MemoryError."]


def test_metrics_count_verdicts_and_latency(serve, files):
    with serve(batch_size=64) as client:
        for status in (200, 400, 408, 413, 500, 503):
            assert f'rlle_requests_total{{status="{status}"}} 0.0' in client.get("/metrics").text
        verdicts = [row["verdict"] for row in client.form(files).json()]
        client.post(b"junk")
        assert {"ok", "unknown"} <= set(verdicts)
        for verdict in ("ok", "ambiguous", "unknown", "error"):
            assert client.metric("rlle_images_total", verdict=verdict) == [*verdicts, "error"].count(verdict)
        assert client.metric("rlle_requests_total", status="200") == client.metric("rlle_request_seconds_count") == 2
        assert client.metric("rlle_request_seconds_sum") > 0
        assert client.metric("rlle_batch_images_sum") == len(files) + 1


def test_info_has_the_model_and_the_drift_of_the_latest_images(serve, task, model):
    with serve(drift_window=20) as client:
        info = client.get("/info").json()
        assert info.items() >= (rlle.info(model) | {"path": model.name}).items()
        assert info["drift"] is None and info["limits"]["max_body"] == 32
        familiar = sorted(task.test.glob("*/00[0-6].png"))[:20]
        for batch, drifted in ((sorted(task.strange.iterdir()), True), (familiar, False)):
            client.form(batch)
            client.post(b"junk")
            drift = client.get("/info").json()["drift"]
            assert (drift["n"], drift["drift"]) == (20, drifted) and drift.items() <= rlle.drift(
                *batch, model=model
            ).items()


def test_an_uncalibrated_model_serves_rows_without_verdicts(serve, task, files):
    ok("attach", *task.backbone)
    with serve(model="rlle.safetensors") as client:
        assert {row["verdict"] for row in client.form(files).json()} == {None}
        assert client.get("/info").json()["drift"] is None
        assert client.metric("rlle_images_total", verdict="none") == len(files)


def test_the_schema_describes_the_rows_and_its_page_names_no_other_host(serve, files):
    with serve(top_k=2) as client:
        schema, (row,) = (
            client.get("/openapi.json").json(),
            client.form(files[:1], params={"explain": "true", "picture": "true"}).json(),
        )
        assert set(schema["paths"]) == {"/score", "/health", "/info", "/metrics"}
        assert list(schema["components"]["schemas"]["Row"]["properties"]) == list(row)
        assert list(schema["components"]["schemas"]["Explanation"]["properties"]) == list(row["explanation"])
        page = client.get("/docs").text
        links = re.findall(r'(?:src|href)="([^"]*)"', page)
        assert links and "//" not in page.replace("// ", "") and all(client.get(f"/{link}").ok for link in links)


def test_explain_adds_parts_that_sum_to_the_novelty_and_changes_nothing_else(serve, files):
    Path("broken.png").write_text("Not an image.")
    some = [files[0], Path("broken.png"), files[-1]]
    with serve() as client:
        plain = client.form(some, params={"explain": "false"}).json()
        rows = client.form(some, params={"explain": "true"}).json()
        refusal = client.form(some, params={"explain": "why"})
    familiar, broken, strange = (row.pop("explanation") for row in rows)
    assert rows == plain
    assert broken is None
    for explanation, row in ((familiar, rows[0]), (strange, rows[2])):
        assert sum(part["contribution"] for part in explanation["parts"]) == pytest.approx(row["novelty"])
        assert explanation["heat"] is None
    assert strange["parts"][0]["exceeds"] == 1 > familiar["parts"][0]["exceeds"]
    assert (refusal.status_code, refusal.json()["detail"]) == (400, "explain can't be 'why'. Use true or false.")


def test_every_answer_from_score_names_the_model(serve, model, files, monkeypatch):
    with serve(max_body=1) as client:
        answers = [client.form(files[:1]), client.post(bytes(2 << 20)), client.post(files={"file": b"x"})]
        monkeypatch.setattr(TorchBackend, "launch", lambda *_: 1 / 0)
        answers.append(client.form(files[:1]))
    assert [answer.status_code for answer in answers] == [200, 413, 400, 500]
    assert {answer.headers["X-Model-Id"] for answer in answers} == {rlle.info(model)["id"]}


def test_a_model_of_an_earlier_release_has_one_id_everywhere_and_is_explained(serve, files):
    model = Path(__file__).parents[1] / "fixtures/format-1/model.safetensors"
    with serve(model=model) as client:
        answer = client.form(files[:1], params={"explain": "true"})
        assert answer.headers["X-Model-Id"] == client.get("/info").json()["id"] == rlle.info(model)["id"]
    assert answer.json()[0]["explanation"]["parts"]


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_base64_is_named_as_the_cause(serve, files, kind):
    text = base64.b64encode(encode(Image.open(files[0]), kind)).decode()
    with serve() as client:
        for body in (json.dumps({"image": text}), json.dumps([{"b64": text}]).replace("/", "\\/")):
            assert client.post(body).json()[0]["error"].startswith("it is JSON with an image in base64; send the file")
        for body in (text, f"data:image/png;base64,{text}"):
            assert client.post(body).json()[0]["error"].startswith("it is an image in base64; send the file")


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ("filename*=UTF-8''%C5%81%C3%B3d%C5%BA.png", "Łódź.png"),
        ("filename*=iso-8859-1'fr'caf%E9.png", "café.png"),
        ("filename=\"a.png\"; filename*=utf-8''%E7%8C%AB.png", "a.png"),
        ("filename*=nonsense''a.png", "a.png"),
        ('filename="2*=猫.png"', "2*=猫.png"),
    ],
)
def test_a_file_may_be_named_in_the_extended_form(serve, files, parameters, name):
    head = f'--b\r\nContent-Disposition: form-data; name="files"; {parameters}\r\n\r\n'.encode()
    with serve() as client:
        body = head + files[0].read_bytes() + b"\r\n--b--\r\n"
        (row,) = client.post(body, headers={"Content-Type": "multipart/form-data; boundary=b"}).json()
    assert (row["path"], row["label"]) == (name, "blue")


def test_bad_settings_a_taken_port_and_a_missing_extra_are_explained(model, monkeypatch, no_work):
    assert "--port can't be 70000" in run("serve", "--port", 70000).error
    assert "no checkpoint" in run("serve", "--port", 0).error
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use. Choose another" in run("serve", "--model", model, "--port", taken.getsockname()[1]).error
    monkeypatch.setitem(sys.modules, "python_multipart", None)
    assert "needs the 'serve' extra" in run("serve", "--model", model, "--port", 0).error


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_lets_running_requests_finish(model, files, stop):
    script = "import signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); from rlle.cli.main import process"
    words = [sys.executable, "-c", f"{script}; sys.exit(process())", "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            client, body = (
                Client(int(re.search(r"127.0.0.1:(\d+)", server.stderr.readline())[1])),
                files[0].read_bytes(),
            )
            with (
                client.announce(len(body)) as running,
                closing(http.client.HTTPConnection("127.0.0.1", client.port)) as idle,
            ):
                until(lambda: client.metric("rlle_queue_images") == 1)
                idle.connect()
                assert client.get("/health").ok
                server.send_signal(stop)
                assert idle.sock.recv(1) == b""  # The shutdown has begun.
                running.send(body)
                assert json.load(running.getresponse())[0]["label"] == "blue"
            assert server.communicate(timeout=60) == ("", "") and server.returncode == 128 + stop
        finally:
            server.kill()
