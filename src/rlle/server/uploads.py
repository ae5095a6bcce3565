"""From a request to its images. Nothing in a request is ever taken for a path or an address."""

import asyncio
import base64
import io
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from email.message import Message

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from rlle.data.images.formats import looks_like_image
from rlle.data.items import BytesItem
from rlle.data.pages import pages_of
from rlle.errors import UnreadableImageError
from rlle.server.admission import Ticket
from rlle.settings.serving import ServeSettings

# An upload holds memory, and delays a shutdown.
UPLOAD_SECONDS = 60.0
STALL_SECONDS = 5.0
_LEAST_BYTES_A_SECOND = 1000
_HOW = "Send each image as a file in the field 'files', as `curl -F files=@photo.jpg` does."
_SEARCHED_BYTES = 4096
_BASE64_START = re.compile(rb"(?<![\w+/\\])[A-Za-z0-9+/\\]{24}")


class _Parser(MultiPartParser):
    spool_max_size = 0  # No limit, so no image is written to a disk.
    ended = False

    def on_headers_finished(self) -> None:
        # Starlette ignores `filename*=`, which some clients send for a name that is not ASCII.
        disposition = self._current_part.content_disposition or b""
        name = _extended_file_name(disposition) if b"*=" in disposition else None
        if name is not None:
            self._current_part.content_disposition = disposition + b'; filename=""'
        super().on_headers_finished()
        if name is not None and self._current_part.file:
            self._current_part.file.filename = name

    def on_end(self) -> None:
        self.ended = True


async def read_images(request: Request, settings: ServeSettings, ticket: Ticket) -> list[BytesItem]:
    """Return the files of a multipart body. Any other body is one image, whatever type it claims.

    Args:
        request: The request, whose body has not been read.
        settings: The limits on the body.
        ticket: Counts the body's bytes as they come.
    """
    try:
        with ticket.uploading():
            async with aclosing(_chunks(request, settings.max_body, ticket)) as chunks:
                if request.headers.get("content-type", "").lower().startswith("multipart/"):
                    return await _files(await _form(request, chunks, settings))
                return [BytesItem("#0", None, await _joined(chunks))]
    except TimeoutError:
        message = f"The body came too slowly. It may pause for {STALL_SECONDS:g} seconds, and take {UPLOAD_SECONDS:g}."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "The body broke off.") from None


def with_all_pages(files: Sequence[BytesItem], most: int) -> list[BytesItem]:
    """Return an image for each page of each file. Parsing a TIFF takes time, so call this off the event loop."""
    items: list[BytesItem] = []
    for file in files:
        items += pages_of(file, most + 1)
        if len(items) > most:
            raise _too_many(most)
    return items


def _too_many(most: int) -> HTTPException:
    return HTTPException(413, f"The request has more than {most} images, which --max-queue sets.")


def why_unreadable(data: bytes, error: UnreadableImageError) -> str:
    """Return the text of an error row, which names the true cause if the upload is an image in base64.

    Args:
        data: The upload.
        error: What the decoder made of it.
    """
    start = data[:_SEARCHED_BYTES]
    if b"\0" in start:  # It is no text.
        return str(error)
    for found in _BASE64_START.findall(start):
        letters = found.replace(b"\\", b"")[:16]  # JSON may escape a slash.
        if len(letters) == 16 and looks_like_image(base64.b64decode(letters)):
            form = "JSON with an image in base64" if start.lstrip()[:1] in b'{["' else "an image in base64"
            return f"it is {form}; send the file's own bytes, as `curl --data-binary @photo.jpg` does"
    return str(error)


async def _chunks(request: Request, mebibytes: float, ticket: Ticket) -> AsyncGenerator[bytes, None]:
    def check(size: int) -> None:
        if size > mebibytes * 2**20:
            raise HTTPException(413, f"The body is over the limit of {mebibytes:g} MiB, which --max-body sets.")

    stated = int(request.headers.get("content-length", 0))
    check(stated)
    now = asyncio.get_running_loop().time
    started = now()
    received = 0
    stream = request.stream()
    while True:
        allowed = min(STALL_SECONDS + received / _LEAST_BYTES_A_SECOND, UPLOAD_SECONDS)
        async with asyncio.timeout_at(min(now() + STALL_SECONDS, started + ticket.waited + allowed)):
            chunk = await anext(stream, None)
        if chunk is None:
            return
        received += len(chunk)
        check(received)  # A chunked body states no length.
        await ticket.take_bytes(received, stated)
        yield chunk


async def _joined(chunks: AsyncGenerator[bytes, None]) -> bytes:
    with io.BytesIO() as body:
        async for chunk in chunks:
            body.write(chunk)
        return body.getvalue()


async def _form(request: Request, chunks: AsyncGenerator[bytes, None], settings: ServeSettings) -> FormData:
    parser = _Parser(request.headers, chunks, max_files=settings.max_queue)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise _too_many(settings.max_queue) from None
        is_long_text = error.message.startswith("Part exceeded")
        fault = "A field has no file name, and so holds text." if is_long_text else error.message
        raise HTTPException(400, f"{fault} {_HOW}") from None
    if not parser.ended:  # The parser would drop the unfinished file in silence.
        raise HTTPException(400, f"The form ends before its closing boundary. {_HOW}")
    return form


async def _files(form: FormData) -> list[BytesItem]:
    items: list[BytesItem] = []
    for field, part in form.multi_items():
        if field != "files" or not isinstance(part, UploadFile):
            fault = "is not known" if field != "files" else "has no file name, and so holds text"
            raise HTTPException(400, f"The field {field!r:.80} {fault}. {_HOW}")
        with part.file as file:
            items.append(BytesItem(part.filename or f"#{len(items)}", None, file.read()))
    if not items:
        raise HTTPException(400, f"The form is empty. {_HOW}")
    return items


def _extended_file_name(disposition: bytes) -> str | None:
    header = Message()
    header["Content-Disposition"] = disposition.decode(errors="replace")
    try:
        return header.get_filename()
    except ValueError:  # The name of its character set is damaged.
        return ""
