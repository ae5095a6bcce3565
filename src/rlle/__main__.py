from rlle.cli.main import process
from rlle.runtime.ranks import joined

with joined():
    raise SystemExit(process())
