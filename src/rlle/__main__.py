"""`python -m rlle`, which is also how torchrun starts each rank."""

import os
import sys

from rlle.cli.main import process
from rlle.cli.results import GATE_FAILED, UNREADABLE_FILES
from rlle.runtime.ranks import joined, ranks

with joined():
    code = process()
    if ranks().count > 1 and code not in (0, GATE_FAILED, UNREADABLE_FILES):
        # The others may be waiting for this rank, and then closing NCCL would wait for them. torchrun stops them.
        sys.stderr.flush()
        os._exit(code)
raise SystemExit(code)
