"""The one loop for small problems, whose inputs are rows of a table: heads on features, and networks on vectors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from rlle.runtime.device import upload
from rlle.runtime.events import Advance
from rlle.training.objective import DivergenceCheck
from rlle.training.schedule import Schedule

_CHECK_EVERY = 50


@dataclass(frozen=True)
class Descent:
    """AdamW, with a rate that falls on a cosine."""

    schedule: Schedule
    learning_rate: float
    weight_decay: float
    advice: str = "Lower --head-lr or --repulsion-weight."

    def run(
        self,
        parameters: Iterable[nn.Parameter],
        loss_of: Callable[[Tensor], Tensor],
        after_step: Advance = lambda _: None,
        batches: Iterable[np.ndarray] | None = None,
    ) -> None:
        """`loss_of` gets each step's rows: the schedule's, unless there are other `batches`."""
        optimizer = torch.optim.AdamW(parameters, self.learning_rate, weight_decay=self.weight_decay, fused=True)
        check = DivergenceCheck(self.advice)
        with torch.enable_grad():
            for step, rows in enumerate(batches or self.schedule.batches()):
                optimizer.param_groups[0]["lr"] = self.learning_rate * self.schedule.rate(step)
                loss = loss_of(torch.from_numpy(rows))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if step % _CHECK_EVERY == 0 or step == self.schedule.steps - 1:
                    check(loss, step + 1)
                after_step(1)


def batch_of(table: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    return upload(table.index_select(0, upload(rows, table.device)), device)
