"""What the pages share: escaped templates, and pictures inside the file."""

import base64
import hashlib
import io
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from rlle.reports.formats import printable
from rlle.runtime.files import write_output


def render(path: Path, template: str, /, **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("rlle.reports", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "data_uri": data_uri, "text": printable, "sha256": _sha256}
    write_output(path, environment.get_template(template).render(**values).encode(errors="backslashreplace"))


def thumbnail(picture: Image.Image, side: int) -> bytes:
    """Return a JPEG of at most this size."""
    file, small = io.BytesIO(), picture.copy()
    small.thumbnail((side, side))
    small.save(file, "JPEG", quality=80)
    return file.getvalue()


def _percent(share: float | None) -> str:
    return "\N{EN DASH}" if share is None else f"{share:.1%}"


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _sha256(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
