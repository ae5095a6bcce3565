"""The settings of `rlle serve`."""

from typing import Annotated

from pydantic import Field

from rlle.settings import ScorerSettings, fields
from rlle.settings.fields import Count, Positive, Text, setting


class ServeSettings(ScorerSettings):
    host: Annotated[str, Field(min_length=1)] = setting(
        "127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.", "ADDRESS"
    )
    port: Annotated[int, Field(ge=0, le=65535)] = setting(8000, "The port to listen on. 0 takes a free one.", "N")
    keep: Text | None = setting(
        None, "Save the images that are unknown here, and a sample of the nearly unknown, for `rlle review`.", "FOLDER"
    )
    keep_limit: Count = setting(
        1000, "Save no more while that folder holds this many. The sample has a fifth as many.", "N"
    )
    reload: bool = setting(False, "Take up the model file whenever it is replaced.")
    max_pixels: Annotated[int, Field(ge=1, le=300_000_000)] = setting(
        100_000_000, "The most pixels in an image. A larger one gets an error row.", "N"
    )
    max_body: Positive = setting(32, "The largest request, in MiB. A larger one gets 413.", "MIB")
    max_queue: Count = setting(512, "The most images that may await their rows. More get 503.", "N")
    drift_window: Count = setting(1000, "How many of the latest images /info tests for drift.", "N")
    level: fields.Level = setting(0.05, "The share of unchanged windows that may be called drift.", "RATE")
