"""Measure `rlle serve` on loopback: its memory and latency under hard loads, and its rate against `score`.

    python benchmarks/serving.py MODEL JPEG_FOLDER [--only bounds|rate] [--requests N]

The server has its default limits, and the system caps its memory at 4 GB. The clients share its cores. It needs Linux.

Bounds: during each load, one more client sends a small photo four times a second, and notes its longest wait. Memory is
resident memory, against that of the server before its first request. "After" is three seconds after the load.

Rate: each of 16 clients keeps its connection, and sends one image as soon as its last is answered. `score` runs before
and after, and the mean counts. Both sides have their model loaded.
"""

import argparse
import json
import re
import resource
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from time import perf_counter, sleep

from decoding import CAP, by_pillow, png
from urllib3 import encode_multipart_formdata

import rlle

CLIENTS, REQUESTS, ROUNDS = 16, 10_000, 5
SETTLING_SECONDS = 3

# Sends something to a port, and returns a word for each thing that came of it.
Client = Callable[[int], list[str]]


@contextmanager
def server(model: Path) -> Iterator[tuple[int, int]]:
    """Run the command under the cap, and yield its port and its process's id."""
    words = [sys.executable, "-m", "rlle", "serve", "--model", model, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP, CAP))
            said = ""
            while not (address := re.search(r"127\.0\.0\.1:(\d+)", said)):
                said += process.stderr.readline() or sys.exit(said)
            yield int(address[1]), process.pid
        finally:
            process.terminate()


def send(port: int, bodies: list[bytes]) -> int:
    """Return how many requests got no scored row."""
    waiting = iter(bodies)

    def client(_: int) -> int:
        failed = 0
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            for body in waiting:
                try:
                    connection.request("POST", "/score", body)
                    answer = connection.getresponse()
                    content = answer.read()
                    failed += answer.status != 200 or json.loads(content)[0]["label"] is None
                except (OSError, HTTPException):
                    failed += 1
                    connection.close()
        return failed

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)))


def metric(port: int, name: str) -> float:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        return float(re.search(rf"^{name} (.*)", connection.getresponse().read().decode(), re.MULTILINE)[1])


def photos_in(folder: Path, count: int) -> list[Path]:
    paths = list(islice(cycle(sorted(folder.rglob("*.jpg"))), count))
    return paths or sys.exit(f"No .jpg files in {folder}.")


def rows(model: Path, folder: Path, requests: int = REQUESTS) -> Iterator[tuple[str, str, str, float]]:
    """Yield the fields of speed.py's rows: work, ours, peer and ratio."""
    paths = photos_in(folder, max(CLIENTS, requests // ROUNDS))
    scorer, bodies, total = rlle.Scorer(model, device="cpu"), [path.read_bytes() for path in paths], ROUNDS * len(paths)

    def score_rate() -> float:
        started = perf_counter()
        return len(scorer.score(paths)) / (perf_counter() - started)

    scorer.score(paths[: 4 * CLIENTS])
    with server(model) as (port, _):
        failed, memory = send(port, bodies[: 4 * CLIENTS]), []
        before, started = score_rate(), perf_counter()
        for _ in range(ROUNDS):
            failed += send(port, bodies)
            memory.append(metric(port, "process_resident_memory_bytes") / 2**20)
        ours = total / (perf_counter() - started)
        batch = metric(port, "rlle_batch_images_sum") / metric(port, "rlle_batch_images_count")
    peer, work = fmean([before, score_rate()]), f"`serve`, {CLIENTS} clients, {total:,} requests"
    yield work, f"{ours:.1f} images/s, in batches of {batch:.1f}", f"`score`: {peer:.1f}", ours / peer
    yield "its failed requests", str(failed), "", failed
    first, most = memory[0], max(memory[1:])
    yield "its memory", f"at most {most:.0f} MiB", f"after {len(paths):,}: {first:.0f}", most / first


def upload(*files: bytes) -> Client:
    body, kind = encode_multipart_formdata([("files", ("image", file)) for file in files])

    def client(port: int) -> list[str]:
        with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            connection.request("POST", "/score", body, {"Content-Type": kind})
            answer = connection.getresponse()
            if answer.status != 200:
                return [f"status {answer.status}"]
            return ["error rows" if row["error"] else "scored" for row in json.load(answer)]

    return client


def stall(start: bytes, count: int, port: int) -> list[str]:
    """Open connections, send `start` on each, and wait until the server has closed them all."""
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 120)) for _ in range(count)]
        for connection in connections:
            connection.sendall(start)
        for connection in connections:
            with suppress(ConnectionError):
                while connection.recv(4096):
                    pass
    return ["closed"] * count


def loads(photos: list[bytes]) -> dict[str, list[Client]]:
    """Return the clients of each load, which all start at once."""
    heavy = [png(7200, 7200, 16, 4), by_pillow(8000, "CMYK", "JPEG", progressive=True), by_pillow(5500, "RGB", "WEBP")]
    stalled = b"POST /score HTTP/1.1\r\nHost: rlle\r\nContent-Length: 1000000\r\n\r\nx"
    each = {
        "Two 16-bit PNGs of 17,000 x 17,000, and a 1-bit one of 4,000,000 x 70": [
            upload(*[png(17_000, 17_000, 16, 1)] * 2),
            upload(png(4_000_000, 70, 1, 1)),
        ],
        "Three requests of two RGBA PNGs of 7,900 x 7,900": [upload(*[png(7900, 7900, 8, 4)] * 2)] * 3,
        "A 16-bit PNG, a progressive JPEG and a WebP, each near the limit on memory": list(map(upload, heavy)),
        "40 uploads of 30 MB": [upload(by_pillow(3160, "RGB", "BMP"))] * 40,
        f"One request of {len(photos)} photos": [upload(*photos)],
        "512 uploads that stall, and 64 silent connections": [partial(stall, stalled, 512), partial(stall, b"", 64)],
    }
    return each | {"All of these at once": [client for clients in each.values() for client in clients]}


def megabytes(process: int, field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024 / 1e6


def under_load(port: int, clients: list[Client], small: Client) -> tuple[Counter[str], float, int]:
    """Return what came of the load, and the small client's longest wait and number of refusals."""
    longest, refusals = 0.0, 0
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client, port) for client in clients]
        while not all(each.done() for each in running):
            sleep(0.25)
            started = perf_counter()
            refusals += small(port) != ["scored"]
            longest = max(longest, perf_counter() - started)
    return Counter(word for each in running for word in each.result()), longest, refusals


def print_bounds(model: Path, folder: Path) -> None:
    photos = [path.read_bytes() for path in photos_in(folder, 200)]
    all_loads = loads(photos)
    with server(model) as (port, process):
        sleep(SETTLING_SECONDS)
        idle = megabytes(process, "VmRSS")
        print(f"Idle: {idle:.0f} MB.\n")
        print("| Load | Outcome | Took | Peak above idle | After, over idle | A small request's longest wait |")
        print("|---|---|---|---|---|---|")
        for name, clients in all_loads.items():
            Path(f"/proc/{process}/clear_refs").write_text("5")  # Forget the peak so far.
            started = perf_counter()
            outcomes, longest, refusals = under_load(port, clients, upload(photos[0]))
            seconds = perf_counter() - started
            sleep(SETTLING_SECONDS)
            cells = (
                name,
                ", ".join(f"{word}: {count}" for word, count in sorted(outcomes.items())),
                f"{seconds:.1f} s",
                f"{megabytes(process, 'VmHWM') - idle:.0f} MB",
                f"{megabytes(process, 'VmRSS') / idle:.2f}",
                f"{longest:.2f} s" + (f", {refusals} refused" if refusals else ""),
            )
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path, help="holds .jpg files")
    parser.add_argument("--only", choices=("bounds", "rate"))
    parser.add_argument("--requests", type=int, default=REQUESTS, help="for the rate")
    arguments = parser.parse_args()
    if arguments.only != "rate":
        print_bounds(arguments.model, arguments.folder)
    if arguments.only != "bounds":
        print("\n| Work | Result | Against | Ratio |\n|---|---|---|---|")
        for work, ours, peer, ratio in rows(arguments.model, arguments.folder, arguments.requests):
            print(f"| {work} | {ours} | {peer} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
