"""Interrupting a backbone's training cleanly, and resuming it from a snapshot beside its output."""

import json
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rlle.checkpoints.tensors import serialised
from rlle.errors import InputError, first_line, listing
from rlle.runtime.events import log
from rlle.runtime.files import write_output
from rlle.runtime.ranks import ranks
from rlle.settings.fields import MOST_MEMBERS

SAVE_EVERY_SECONDS = 30.0
# A large model is saved less often, so that saving takes at most this share of the time.
_LARGEST_SAVING_SHARE = 0.05
_FORMAT = 1
_METADATA_KEY = "rlle.resume"


class Snapshots:
    """Saves and restores weights and optimiser. Batches and random draws follow from the step number.

    `identity` holds everything that decides the run's result. A snapshot of another run is refused.
    """

    def __init__(self, path: Path, identity: dict[str, Any], *, resume: bool) -> None:
        self.path = path
        self._identity = json.loads(json.dumps(identity))
        self._due = time.monotonic() + SAVE_EVERY_SECONDS
        self._resuming = resume and self.path.exists()
        if len(set(ranks().gather(self._resuming))) > 1:
            raise InputError(f"Only some ranks see {self.path}. Copy it to every machine, or put -o on a shared disk.")
        if self._resuming:
            self._check_identity()
        elif resume:
            log.info("There is no %s to resume, so this starts from the beginning.", self.path)

    @property
    def due(self) -> bool:
        return ranks().is_main and time.monotonic() >= self._due

    def save(
        self,
        steps: int,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
        *,
        is_last: bool = False,
    ) -> bool:
        """Keep the state after `steps` steps. A failure is a warning: training can go on without."""
        if not ranks().is_main:
            return False
        started = time.monotonic()
        tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
        moments = {} if is_last else optimizer.state_dict()["state"]  # They are twice the size of the weights.
        for index, state in moments.items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        record = {"format": _FORMAT, "steps": steps, "scaler": scaler.state_dict(), "identity": self._identity}
        try:
            write_output(self.path, serialised(tensors, {_METADATA_KEY: json.dumps(record)}))
        except OSError as error:
            log.warning("Can't save %s, so --resume would lose the latest steps: %s.", self.path, first_line(error))
            return False
        finally:
            now = time.monotonic()
            self._due = now + max(SAVE_EVERY_SECONDS, (now - started) / _LARGEST_SAVING_SHARE)
        return True

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler) -> int:
        """Load the snapshot if this run resumes one, and return the number of steps that are done."""
        if not self._resuming:
            return 0
        record = self._record()
        tensors = safetensors.torch.load_file(self.path)
        if len(set(ranks().gather(record["steps"]))) > 1:
            raise InputError(f"The machines hold different copies of {self.path}. Copy the first machine's to all.")
        model.load_state_dict({k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")})
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            if key.startswith("optimizer."):
                _, index, name = key.split(".")
                # The fused optimiser walks through memory, so its state must be laid out like the parameter.
                like = tensor if name == "step" else parameters[int(index)]
                state.setdefault(int(index), {})[name] = torch.empty_like(like).copy_(tensor)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        if record["scaler"]:
            scaler.load_state_dict(record["scaler"])
        log.info("Resuming after step %d.", record["steps"])
        return int(record["steps"])

    def _record(self) -> dict[str, Any]:
        try:
            with safe_open(self.path, framework="pt") as handle:
                record: dict[str, Any] = json.loads((handle.metadata() or {})[_METADATA_KEY])
            if record["format"] > _FORMAT:
                raise InputError(f"{self.path} was written by a newer rlle. Upgrade rlle to resume it.")
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is damaged. Run again without --resume.") from error
        return record

    def _check_identity(self) -> None:
        saved = self._record()["identity"]
        # Only what the snapshot knows of, so that a later version may add settings.
        changed = [key for key, value in saved.items() if self._identity.get(key, value) != value]
        if changed:
            raise InputError(
                f"{self.path} belongs to a run that differs in {listing(changed)}. "
                "Repeat that run's command, or leave out --resume."
            )


def snapshot_path(output: Path, member: int) -> Path:
    return output.with_name(f"{output.name}.resume{f'.{member + 1}' if member else ''}")


def discard_snapshots(output: Path, members: int) -> None:
    for member in range(members if ranks().is_main else 0):
        snapshot_path(output, member).unlink(missing_ok=True)


def set_aside_snapshots(output: Path) -> None:
    """Keep what an earlier run left, of all its members, under other names."""
    for path in (snapshot_path(output, member) for member in range(MOST_MEMBERS)):
        if ranks().is_main and path.exists():
            kept = path.replace(path.with_name(path.name + ".bak"))
            log.warning("Starting afresh, as --resume was not given. The unfinished run is now %s.", kept)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a signal that arrives inside the block when the block ends."""
    if threading.current_thread() is not threading.main_thread():  # Signals never interrupt another thread.
        yield
        return
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda caught, _: arrived.append(caught))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not None  # A handler that Python did not install can't be put back.
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in arrived:
            signal.raise_signal(caught)
