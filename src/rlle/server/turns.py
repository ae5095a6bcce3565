"""A queue in which requests take turns, so that a small one never waits for all the images of a large one."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Job = TypeVar("Job")


class Turns(Generic[Job]):
    """Gives one job of each owner in turn, and an owner's jobs in order. The caller does the locking."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[Hashable, deque[Job]] = OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._jobs.values()))

    def add(self, owner: Hashable, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._jobs.setdefault(owner, deque()).append(job)

    def pop(self) -> Job:
        owner, jobs = self._jobs.popitem(last=False)
        job = jobs.popleft()
        if jobs:
            self._jobs[owner] = jobs
        return job

    def drop(self, owner: Hashable) -> None:
        self._jobs.pop(owner, None)
