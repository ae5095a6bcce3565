import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import encode, png_bytes
from PIL import Image
from server_helpers import until

from rlle.data import items
from rlle.server import admission, connections, decoders, uploads


@pytest.fixture
def large(monkeypatch):
    """Files for the second and third lane. Their decoding is recorded, and held until `free` is set."""
    monkeypatch.setattr(decoders, "_SMALL_MEMORY", 1_000_000)
    monkeypatch.setattr(decoders, "_MEDIUM_LANE_MEMORY", 5_000_000)
    watch = SimpleNamespace(begun=[], free=threading.Event(), medium=Path("medium.png"), huge=Path("huge.png"))
    Image.new("RGB", (250, 250)).save(watch.medium)
    Image.new("RGB", (600, 600)).save(watch.huge)
    decode = items.decode_cheaply

    def held(data, decoding, name):
        if name in ("medium.png", "huge.png"):
            watch.begun.append(name)
            assert watch.free.wait(60)
        return decode(data, decoding, name)

    monkeypatch.setattr(items, "decode_cheaply", held)
    return watch


def is_closed(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 20):
            pass
    return True  # Or `recv` has timed out.


def test_too_large_a_request_gets_413_before_its_body_is_read(serve, files):
    with serve(max_body=1, max_queue=3) as client:
        with client.announce(2**20 + 1) as connection:
            assert connection.getresponse().status == 413
        for options in (
            {"body": bytes(8 << 20)},
            {"body": iter([bytes(2**19)] * 3)},
            {"files": {"files": bytes(2**20)}},
        ):
            answer = client.post(**options)
            assert answer.status_code == 413 and "1 MiB" in answer.json()["detail"]
        assert "more than 3 images" in (answer := client.form(files[:4])).json()["detail"] and answer.status_code == 413
        assert client.post(bytes(2**20)).status_code == client.form(files[:3]).status_code == 200


def test_an_image_that_is_too_large_gets_an_error_row_from_its_header_alone(serve, files):
    headers = [(17_000, 17_000, 16, 0), (4_000_000, 70, 1, 0), (2_000_000, 45, 16, 6), (1, 90_000_000, 1, 0)]
    parts = [("files", png_bytes(*header, [b""])) for header in headers]
    with serve() as client:
        *errors, last = client.post(files=[*parts, ("files", files[0].read_bytes())]).json()
    assert [row["error"].partition(" pixels of")[0] for row in errors] == [
        "over the limit of 100 megapixels: 17000 x 17000",
        "over the limit of 100 megapixels: 4000000 x 70",
        "too large to decode: 2000000 x 45",
        "too large to decode: 1 x 90000000",
    ]
    assert last["label"] == "blue"


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_max_pixels_counts_the_pixels_in_the_file(serve, kind):
    with serve(max_pixels=400_000) as client:
        fits, over = (client.post(encode(Image.new("RGB", (width, 500)), kind)).json()[0] for width in (800, 801))
    assert (fits["error"], over["error"]) == (None, "over the limit of 0.4 megapixels: 801 x 500")


def test_each_page_of_a_tiff_gets_a_row_and_counts_towards_the_limits(serve, files):
    first, *others = [Image.open(files[row]) for row in (0, 12, 24)]
    scan = encode(first, "TIFF", save_all=True, append_images=others)
    with serve(max_queue=4, max_pixels=10_000) as client:
        rows = client.post(files=[("files", ("scan.tif", scan)), ("files", ("a.png", encode(first)))]).json()
        assert [(row["path"], row["label"]) for row in rows] == [
            ("scan.tif", "blue"),
            ("scan.tif#1", "green"),
            ("scan.tif#2", "red"),
            ("a.png", "blue"),
        ]
        assert [row["path"] for row in client.post(scan).json()] == ["#0", "#0#1", "#0#2"]
        refusal = client.post(files=[("files", ("scan.tif", scan))] * 2)
        assert refusal.status_code == 413 and "more than 4 images" in refusal.json()["detail"]
        uneven = encode(first, "TIFF", save_all=True, append_images=[first.resize((200, 200))])
        assert [row["error"] for row in client.post(uneven).json()] == [
            None,
            "over the limit of 0.01 megapixels: 200 x 200",
        ]
        assert client.metric("rlle_queue_images") == 0


def test_large_images_are_decoded_few_at_a_time_and_small_ones_go_by(serve, files, large):
    with serve(workers=4) as client, ThreadPoolExecutor(4) as pool:
        slow = [pool.submit(client.form, [path] * 2) for path in (large.huge, large.medium) * 2]
        until(lambda: client.metric("rlle_queue_images") == 8 and len(large.begun) >= 2)
        assert client.form(files[:3]).ok
        assert sorted(large.begun) == ["huge.png", "medium.png"]
        large.free.set()
        assert all(row["verdict"] for answer in slow for row in answer.result().json())


def test_a_small_request_takes_turns_with_a_long_one(serve, files, backbone, monkeypatch):
    batches = []
    monkeypatch.setattr("rlle.server.monitoring.Metrics.add", lambda _, rows: batches.append([r.path for r in rows]))
    monkeypatch.setattr("rlle.server.batching.stream_count", lambda _: 1)
    submitted = []
    add = decoders.Turns.add
    monkeypatch.setattr("rlle.server.batching.Turns", type("Watched", (decoders.Turns,), {}))
    monkeypatch.setattr("rlle.server.batching.Turns.add", lambda *given: submitted.append(add(*given)))
    with serve(batch_size=4) as client, ThreadPoolExecutor(2) as pool:
        backbone.free.clear()
        long = pool.submit(client.form, files[:40])
        until(lambda: len(submitted) == 2)
        short = pool.submit(client.form, files[-1:])
        until(lambda: len(submitted) == 3)
        backbone.free.set()
        assert [row["path"] for row in long.result().json()] == list(map(str, files[:40]))
        assert short.result().ok
    assert str(files[-1]) in batches[1]


def test_the_images_of_a_client_that_has_left_are_not_decoded(serve, large):
    part = b'--b\r\nContent-Disposition: form-data; name="files"; filename="huge.png"\r\n\r\n%b\r\n'
    with serve() as client:
        connection = http.client.HTTPConnection("127.0.0.1", client.port)
        body = part % large.huge.read_bytes() * 9 + b"--b--\r\n"
        connection.request("POST", "/score", body, {"Content-Type": "multipart/form-data; boundary=b"})
        until(lambda: large.begun)
        connection.close()
        until(lambda: client.metric("rlle_queue_images") == 0)
        large.free.set()
        assert client.form([large.huge]).ok
    assert len(large.begun) == 2


@pytest.fixture
def little_room(monkeypatch):
    """Memory for two bodies of 1 MiB, and for small ones beside them. Records who has room, and the memory in use."""
    monkeypatch.setattr(admission, "SHARED_BYTES", int(2.5 * 2**20))
    monkeypatch.setattr(admission, "SMALL_BODY_BYTES", 2**18)
    monkeypatch.setattr(uploads, "STALL_SECONDS", 60)
    watch = SimpleNamespace(admitted=set(), in_use=[])
    take = admission.Ticket.take_bytes

    async def watched(ticket, received, stated):
        await take(ticket, received, stated)
        if received >= 2**19:
            watch.admitted.add(ticket)
        watch.in_use.append(ticket._admission.bytes)

    monkeypatch.setattr(admission.Ticket, "take_bytes", watched)
    return watch


@pytest.mark.parametrize("limit", ["WAIT_SECONDS", "MOST_WAITING"])
def test_uploads_share_a_fixed_memory_in_which_small_ones_keep_a_place(serve, files, little_room, monkeypatch, limit):
    monkeypatch.setattr(admission, limit, 0)
    with serve() as client:
        with ExitStack() as stack:
            for count in (1, 2, 3):  # The third is the one that may go beyond.
                stack.enter_context(client.announce(2**20)).send(bytes(2**19))
                until(lambda count=count: len(little_room.admitted) == count)
            for body in (bytes(2**19), iter([bytes(2**19)])):
                refusal = client.post(body)
                assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
            assert client.form(files[:1]).ok
        until(lambda: client.post(bytes(3 << 20)).ok)


def test_more_uploads_than_fit_are_held_back_and_all_get_their_rows(serve, files, little_room):
    body = files[0].read_bytes().ljust(2**20, b"\0")
    with serve() as client, ThreadPoolExecutor(16) as pool:
        assert [answer.json()[0]["label"] for answer in pool.map(client.post, [body] * 16)] == ["blue"] * 16
        assert max(little_room.in_use) <= admission.SHARED_BYTES
        client.post(b"x")
        assert little_room.in_use[-1] == 1


def test_stalled_uploads_keep_nobody_out(serve, files, monkeypatch):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 60)
    with serve(max_queue=2) as client:
        with ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(client.announce(30 << 20)).send(b"x")
            until(lambda: client.metric("rlle_queue_images") == 3)
            assert client.form(files[:2]).ok
        until(lambda: client.metric("rlle_queue_images") == 0)


@pytest.mark.parametrize("limit", ["STALL_SECONDS", "UPLOAD_SECONDS"])
def test_an_upload_that_is_too_slow_gets_408_and_is_closed(serve, monkeypatch, limit):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 600)
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 600)
    monkeypatch.setattr(uploads, limit, 0.05)
    with serve() as client, client.announce(100) as connection:
        connection.send(b"x")
        answer = connection.getresponse()
        assert (answer.status, answer.will_close) == (408, True)
        assert client.metric("rlle_queue_images") == 0


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST /score HTTP/1.1\r\nContent-",
        b"GET /health HTTP/1.1\r\n\r\nGET /hea",
        b"POST /score HTTP/1.1\r\nContent-Length: 999999999\r\n\r\nx",
    ],
)
def test_a_connection_that_falls_silent_is_closed(serve, monkeypatch, sent):
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    with serve() as client, client.connect() as connection:
        connection.sendall(sent)
        if b"\r\n\r\n" in sent:
            assert connection.recv(4) == b"HTTP"
            connection.sendall(b"l")  # This stops uvicorn's own timer.
        assert is_closed(connection)


def test_a_connection_stays_open_while_its_answer_is_worked_on(serve, files, backbone, monkeypatch):
    with serve() as client, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(connections, "SILENCE_SECONDS", 1)
        backbone.passes.clear()
        backbone.free.clear()
        answer = pool.submit(client.form, files[:1])
        until(lambda: backbone.passes)
        with client.connect() as later:
            assert is_closed(later)
        backbone.free.set()
        assert answer.result().ok


def test_a_request_that_offers_http_2_is_scored_like_any_other(serve, files, caplog):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    with serve() as client:
        (row,) = client.post(files[0].read_bytes(), headers=offer).json()
        assert [row] == client.post(files[0].read_bytes()).json() and row["error"] is None
    assert "upgrade" not in caplog.text.lower()


def test_headers_that_do_not_end_are_refused(serve):
    with serve() as client, client.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(connections.MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"
