import os
import signal
import socket
from concurrent.futures import wait
from contextlib import nullcontext
from types import SimpleNamespace

import hypothesis
import pytest
import torch
from helpers import COLOURS, SIDE, TINY, ok, tiny_network, write_classes, write_strange
from pretend import pretend_accelerator
from safetensors.torch import save_file

from rlle.data.loading import loader
from rlle.data.loading.processes import DecodingProcesses, Remote
from rlle.errors import DownloadError
from rlle.inference.extractor import Extractor
from rlle.runtime import downloads
from rlle.runtime.hub import hub_file
from rlle.runtime.shared_arrays import CAN_SHARE_ARRAYS

# The same examples in every run. Those of one test share its folder, which is harmless where each overwrites its files.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers whose threads compete for cores run many times slower.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


REAL_DEVICES = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


def accelerator_of(item):
    return next((kind for kind in REAL_DEVICES if item.get_closest_marker(kind)), None)


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("real_device")) and not REAL_DEVICES[accelerator_of(item)]:
        pytest.skip(f"needs a real GPU: {marker.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Give a test the accelerator that it is marked for. Fixtures are made before this, so they may be shared."""
    kind = accelerator_of(item)
    with pretend_accelerator(kind) if kind and not REAL_DEVICES[kind] else nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A captured log may hold a file name that is not UTF-8, and a worker of xdist would die sending it."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(scope="session", autouse=True)
def _session_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RLLE_MODEL", "RLLE_MIRROR", "RLLE_CACHE", "NO_COLOR", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        patch.setenv("RLLE_DOWNLOAD", "hub")
        patch.setenv("RLLE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
        patch.setenv("TERM", "xterm")
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
        yield


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    """Work in an empty folder, from a known seed. Only tests marked `hub` may look beyond this machine."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if not request.node.get_closest_marker("hub"):
        resolve = socket.getaddrinfo

        def loopback_only(host, *arguments, **options):
            if host not in ("127.0.0.1", "localhost"):
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return resolve(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    if not REAL_DEVICES.get(accelerator_of(request.node)):
        # The expected values are those of a CPU in float32, whatever this machine has.
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)


@pytest.fixture
def four_threads():
    """Enough for two inference streams of two threads each, whatever this machine has."""
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def in_processes(monkeypatch):
    """Send every batch of an accelerator's loader to its workers, however few. Lists how many rows each decoded."""
    if not CAN_SHARE_ARRAYS:
        pytest.skip("worker processes need Linux")
    decoded, launch, outcomes = [], DecodingProcesses._launch, Remote.outcomes

    def counted(self):
        found = outcomes(self)
        decoded.append(len(found))
        return found

    monkeypatch.setattr(loader, "LEAST_IMAGES_FOR_PROCESSES", 0)
    monkeypatch.setattr(DecodingProcesses, "_launch", lambda self: launch(self) or wait([self._first_answer]))
    monkeypatch.setattr(Remote, "outcomes", counted)
    return decoded


@pytest.fixture
def no_order_trial(monkeypatch):
    """`task.weights` has an output for each class, so `finetune` would first try their order on a few images."""
    monkeypatch.setattr("rlle.finetuning.task.with_named_outputs", lambda head, *_: head)


@pytest.fixture
def no_work(monkeypatch, no_order_trial):
    """Fail if any image gets as far as a backbone."""
    for method in ("extract", "stream"):
        monkeypatch.setattr(Extractor, method, lambda *_, **__: pytest.fail("the work began"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RLLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mirror(monkeypatch, empty_cache):
    """Send the downloads that are not from Hugging Face to a loopback address."""

    def use(url):
        assert url.startswith(("http://127.0.0.1:", "http://nowhere.invalid"))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("RLLE_DOWNLOAD", "all")
        monkeypatch.setenv("RLLE_MIRROR", url)
        monkeypatch.setattr(downloads, "RETRY", downloads.RETRY.new(backoff_factor=0))

    return use


@pytest.fixture(params=["refuses", "unresolved", "silent"])
def dead_server(request, monkeypatch):
    """The address of a server that can't be had, in each of three ways."""
    monkeypatch.setattr(downloads, "FALLBACK_SECONDS", 0.5)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if request.param == "silent":
            listener.listen()
        # The name is refused by the stand-in resolver above, so no look-up leaves this process.
        yield (
            "http://nowhere.invalid"
            if request.param == "unresolved"
            else f"http://127.0.0.1:{listener.getsockname()[1]}"
        )


@pytest.fixture
def published(monkeypatch, tmp_path):
    """Fetch a file from Hugging Face, or skip. It stays in Hugging Face's own cache for the next run."""
    monkeypatch.delenv("RLLE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # Only rlle reads it this late.

    def fetch(repository, name="model.safetensors"):
        try:
            return hub_file(repository, (name,))
        except DownloadError as error:
            pytest.skip(f"needs {repository}: {error.reason}")

    return fetch


@pytest.fixture(scope="session")
def task(tmp_path_factory, _session_environment):
    """Three classes of colour, strange images, and the weights of a tiny backbone. Read-only."""
    root = tmp_path_factory.mktemp("task")
    save_file(tiny_network().state_dict(), root / "tiny.safetensors")
    backbone = ["--backbone", TINY, "--weights", root / "tiny.safetensors", "--image-size", SIDE]
    train = write_classes(root / "train", dict.fromkeys(COLOURS, 60), seed=1)
    repulsion = write_strange(root / "repulsion", 60, seed=3)
    without_data = ["finetune", *backbone, "--repulsion", repulsion, "--head-steps", 150]
    return SimpleNamespace(
        train=train,
        test=write_classes(root / "test", dict.fromkeys(COLOURS, 12), seed=2),
        repulsion=repulsion,
        strange=write_strange(root / "strange", 20, seed=4),
        weights=root / "tiny.safetensors",
        backbone=backbone,
        finetune=[*without_data, "--data", train],
        without_data=without_data,
    )


@pytest.fixture(scope="session")
def model(task, tmp_path_factory):
    """A checkpoint finetuned on `task`. Read-only."""
    path = tmp_path_factory.mktemp("model") / "colours.safetensors"
    ok(*task.finetune, "--head-steps", 600, "--head-lr", 0.01, "--device", "cpu", "--precision", "fp32", "-o", path)
    return path
