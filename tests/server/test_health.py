import socket

import pytest
from server_helpers import until

from rlle.inference.backends.pytorch import TorchBackend
from rlle.server import app, listening, monitoring


def fail(*_):
    raise RuntimeError("CUDA error: the device is lost")


def test_head_is_answered_as_get_is(serve):
    with serve() as client:
        for path in ("/health", "/", "/info", "/metrics"):
            answer = client.request("HEAD", path)
            assert (answer.status_code, answer.content) == (200, b"")


def test_the_port_refuses_connections_while_the_model_loads(serve, monkeypatch):
    with listening.bound("127.0.0.1", 0) as free:
        address = free.getsockname()
    create = app.create_app
    probes = []

    def probed(settings):
        with socket.socket() as probe:
            probes.append(probe.connect_ex(address))
        return create(settings)

    monkeypatch.setattr(app, "create_app", probed)
    with serve(port=address[1]) as client:
        assert client.get("/health").ok
    assert probes[0] != 0


def test_health_fails_after_three_failures_in_a_row_and_returns_with_a_success(serve, files):
    with serve() as client:
        assert client.form(files[:1]).ok
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TorchBackend, "launch", fail)
            statuses = [(client.form(files[:1]).status_code, client.get("/health").status_code) for _ in range(3)]
            assert statuses == [(500, 200), (500, 200), (500, 503)]
        assert client.post(b"junk").ok  # It says nothing about the model.
        assert client.get("/health").json() == {"status": "failing", "detail": "CUDA error: the device is lost."}
        assert client.form(files[:1]).ok
        assert client.get("/health").ok


def test_a_model_that_has_never_worked_fails_at_once_and_can_recover_without_requests(serve, files, monkeypatch):
    monkeypatch.setattr(app, "TEND_SECONDS", 0.01)
    monkeypatch.setattr(monitoring, "RECHECK_SECONDS", 0)
    passes = []
    with serve() as client:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TorchBackend, "launch", lambda *_: fail(passes.append(1)))
            client.form(files[:1])
            until(lambda: len(passes) > 3)
            assert client.get("/health").status_code == 503
        until(lambda: client.get("/health").ok)
