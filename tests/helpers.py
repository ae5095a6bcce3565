"""Made-up images, a tiny backbone, a loopback server and a way to run the command line."""

import contextlib
import functools
import hashlib
import io
import json
import struct
import sys
import threading
import zlib
from collections import OrderedDict
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import timm
import torch
import typer
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torchvision.models.resnet import BasicBlock

from rlle.checkpoints.checkpoint import Checkpoint
from rlle.checkpoints.storage import load_checkpoint
from rlle.checkpoints.tensors import checksum
from rlle.checkpoints.whereabouts import located
from rlle.cli.main import app, main
from rlle.core.calibration import Calibration, LabelCalibration, fit_temperature, out_of_fold_log_probs
from rlle.core.heads import Heads
from rlle.core.kinds import Kind
from rlle.core.verdicts import find_thresholds
from rlle.data.items import ArrayItem
from rlle.finetuning.plan import make_plan
from rlle.finetuning.sources import Listed
from rlle.finetuning.task import Task
from rlle.models.building import load_headless
from rlle.runtime.device import choose_compute
from rlle.settings import BackboneSettings, FinetuneSettings, Targets

TINY = "timm:test_resnet"
SIDE = 32
COLOURS = {"blue": (50, 70, 190), "green": (60, 170, 70), "red": (190, 60, 50)}
COMMAND = [sys.executable, "-m", "rlle"]


def picture(colour, rng, size=(48, 40)):
    """A noisy patch of colour: easy to classify, and never the same twice."""
    blotches = Image.fromarray(rng.integers(0, 80, (5, 6, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pixels = np.array(colour) + np.asarray(blotches) - 40 + rng.normal(0, 6, (size[1], size[0], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def strange_picture(rng):
    """Hard-edged blocks of pure colours, unlike any class."""
    blocks = rng.integers(0, 2, (6, 6, 3), dtype=np.uint8) * 255
    return Image.fromarray(blocks).resize((48, 48), Image.Resampling.NEAREST)


def write_classes(root, counts, seed):
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture(COLOURS.get(name, (128, 128, 128)), rng).save(root / name / f"{number:03}.png")
    return root


def write_strange(root, count, seed):
    rng = np.random.default_rng(seed)
    root.mkdir(parents=True)
    for number in range(count):
        strange_picture(rng).save(root / f"{number:03}.png")
    return root


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def png_bytes(width, height, depth, colour_type, rows):
    """Write a PNG by hand, for the kinds that Pillow can't save."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")


def enliven(network, side=SIDE):
    """Give a new network non-zero weights and real BatchNorm statistics, so that mistakes show."""
    with torch.no_grad():
        for parameter in network.parameters():
            if not parameter.any():
                parameter.normal_(0, 0.1)
        for module in network.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.momentum = None
        network.train()(torch.randn(8, 3, side, side) + torch.randn(8, 3, 1, 1))
    return network.eval()


def tiny_network(classes=3, seed=0):
    torch.manual_seed(seed)
    return enliven(timm.create_model("test_resnet", num_classes=classes))


def saved_backbone(folder, architecture):
    """Save random weights for one of timm's networks in the folder, and return the flags that name it."""
    torch.manual_seed(0)
    options = {"img_size": 64} if "vit" in architecture else {}
    weights = folder / f"{architecture}.safetensors"
    save_file(enliven(timm.create_model(architecture, num_classes=3, **options), 64).state_dict(), weights)
    return ["--backbone", f"timm:{architecture}", "--weights", weights, "--image-size", 64]


def cifar_resnet(blocks, classes=3):
    """He et al.'s CIFAR network, with `blocks` in each stage, under torchvision's names."""
    layers = {"conv1": nn.Conv2d(3, 16, 3, padding=1, bias=False), "bn1": nn.BatchNorm2d(16), "relu": nn.ReLU()}
    layers["layer1"] = nn.Sequential(*(BasicBlock(16, 16) for _ in range(blocks)))
    for name, width in (("layer2", 32), ("layer3", 64)):
        shortcut = nn.Sequential(nn.Conv2d(width // 2, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        rest = (BasicBlock(width, width) for _ in range(blocks - 1))
        layers[name] = nn.Sequential(BasicBlock(width // 2, width, 2, shortcut), *rest)
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(64, classes)}
    return enliven(nn.Sequential(OrderedDict(layers)))


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def error(self):
        """The one error message of a refused command."""
        assert (self.code, self.out) == (2, ""), self.err
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert "Traceback" not in self.err
        return line


class _Stream(io.StringIO):
    terminal = False

    def isatty(self):
        return self.terminal


@functools.cache
def _single_valued(command):
    options = getattr(typer.main.get_command(app).commands.get(command), "params", ())
    return {
        flag: each.name
        for each in options
        if isinstance(each, typer.core.TyperOption) and not (each.multiple or each.is_flag)
        for flag in each.opts
    }


def overriding(*words):
    """Let a test change a flag of a fixture's command. The command line itself refuses two values for one flag."""
    words = list(map(str, words))
    names = _single_valued(words[0] if words else "")
    last = {names[word]: at for at, word in enumerate(words) if word in names}
    stale = {at for at, word in enumerate(words) if word in names and at < last[names[word]]}
    return [word for at, word in enumerate(words) if not {at, at - 1} & stale]


def run(*words, stdin=b"", terminal=False, expect=None):
    """Run the real command line in this process."""
    out, err, before = _Stream(), _Stream(), sys.stdin
    out.terminal = terminal
    sys.stdin = io.TextIOWrapper(io.BytesIO(stdin))
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = main(overriding(*words))
    finally:
        sys.stdin = before
    assert expect is None or code == expect, err.getvalue()
    return Result(code, out.getvalue(), err.getvalue())


def ok(*words, **options):
    return run(*words, "--debug", expect=0, **options)


def plan_of(images=2, backbone="mlp", **options):
    """Resolve settings of `finetune` on a CPU, for made-up images of two classes and an untrained network."""
    settings = FinetuneSettings(backbone=backbone, device="cpu", **options)
    items = [ArrayItem("", "ab"[number % 2], np.zeros((8, 8), np.uint8)) for number in range(images)]
    headless = load_headless(BackboneSettings(backbone="mlp", image_size=8), from_scratch=True)
    network = Checkpoint.uncalibrated(headless.with_heads(Heads(headless.features, 0, 1), []))
    return make_plan(settings, Task(Listed(items, []), ("a", "b"), Kind.CLASSIFIER, network), choose_compute(settings))


def calibrate(prediction, labels, prevalence=None):
    """Calibrate as the commands do, on images that are each their own group."""
    calibration = Calibration.of(prediction)
    if labels is None:
        return calibration
    labelled = LabelCalibration.of(out_of_fold_log_probs(prediction.log_probs, labels), labels, prevalence)
    return replace(calibration, temperature=fit_temperature(prediction.log_probs, labels), labelled=labelled)


def decide(prediction, calibration, **targets):
    return find_thresholds(calibration, prediction.log_probs.shape[1], Targets(**targets)).decide(prediction)


def table_of(path="rlle.safetensors"):
    return located(load_checkpoint(Path(path)).table)


def tensors_of(path):
    from safetensors.torch import load

    return load(Path(path).read_bytes())


@contextlib.contextmanager
def serving(respond):
    """Serve on loopback. `respond(handler)` answers each request; the server lists their paths in `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            respond(self)

        do_HEAD = do_GET

        def reply(self, body, status=200, length=None, headers=()):
            self.send_response(status)
            for name, value in (("Content-Length", len(body) if length is None else length), *headers):
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def rewritten(model, change):
    """Save a changed copy as the default checkpoint, with both checksums as docs/checkpoint.md defines them."""
    with safe_open(model, "pt") as handle:
        metadata = json.loads(handle.metadata()["rlle"])
    tensors = tensors_of(model)
    change(metadata, tensors)
    metadata["checksum"] = checksum(tensors)
    if metadata.pop("metadata_checksum", None):
        metadata["metadata_checksum"] = hashlib.sha256(json.dumps(metadata)[:-1].encode()).hexdigest()
    save_file(tensors, "rlle.safetensors", {"rlle": json.dumps(metadata)})
