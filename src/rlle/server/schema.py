"""What the OpenAPI schema says of `POST /score`, whose body FastAPI does not parse and so can't describe."""

from typing import Any, get_type_hints

from pydantic import BaseModel, create_model

from rlle.core.verdicts import Verdict
from rlle.inference.rows import Score

MODEL_ID_HEADER = "X-Model-Id"


class RankedClass(BaseModel):
    label: str
    probability: float


class NoveltyPart(BaseModel):
    name: str
    contribution: float
    exceeds: float | None


class Explanation(BaseModel):
    """The parts of the novelty, largest first, and a `local` model's heat map, in rows from 0 to 1."""

    parts: list[NoveltyPart]
    heat: list[list[float]] | None


class Refusal(BaseModel):
    detail: str


_FIELDS: dict[str, Any] = get_type_hints(Score, localns={"Verdict": Verdict})
_FIELDS["top_k"] = (list[RankedClass] | None, None)
_FIELDS["explanation"] = (Explanation | None, None)
_FIELDS["picture"] = (str | None, None)
_Row: Any = create_model("Row", __doc__=Score.__doc__, **_FIELDS)
_IMAGE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"files": {"type": "array", "items": _IMAGE}}, "required": ["files"]}
_REFUSALS = {
    400: "The form is malformed, or has a part that is not a file called `files`.",
    408: "The body came too slowly.",
    413: "The body is over `--max-body`, or has more images than `--max-queue`.",
    500: "The model failed.",
    503: "The queue is full, or there is no room for more uploads. Try again after `Retry-After` seconds.",
}
_SWITCHES = {
    "explain": "Add an `explanation` to each row.",
    "picture": "Add to each row the `picture` that the model decoded, as a small JPEG in a data URI.",
}
_HEADERS = {MODEL_ID_HEADER: {"description": "The `id` of the model that answered.", "schema": {"type": "string"}}}

SCORE_REQUEST = {
    "parameters": [
        {"name": name, "in": "query", "description": text, "schema": {"type": "boolean", "default": False}}
        for name, text in _SWITCHES.items()
    ],
    "requestBody": {
        "required": True,
        "content": {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _IMAGE}},
    },
}
SCORE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "One row for each image, in order.", "model": list[_Row], "headers": _HEADERS},
    **{status: {"description": text, "model": Refusal, "headers": _HEADERS} for status, text in _REFUSALS.items()},
}
