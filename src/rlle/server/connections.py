"""Limits on a connection between its requests, where uvicorn has none."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

SILENCE_SECONDS = 5.0
# After an answer. uvicorn closes a connection sooner if nothing at all comes.
IDLE_SECONDS = 10.0
MAX_HEADER_BYTES = 64 << 10


class BoundedProtocol(H11Protocol):
    """Closes a connection whose headers do not come or do not end, or whose answer is not read.

    uvicorn's other parser, httptools, drops the body of a request that offers HTTP/2, as Java's client does.
    """

    _watch: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_watch(SILENCE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watch()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            self._stop_watch()
        elif self.conn.their_state is h11.SEND_BODY:  # Many clients read a refusal only once they have sent it all.
            self._start_watch(SILENCE_SECONDS)

    def on_response_complete(self) -> None:
        self._start_watch(IDLE_SECONDS)
        super().on_response_complete()

    def _should_upgrade(self) -> bool:
        """An offer of another protocol is passed over, without uvicorn's warning for each request."""
        return False

    def _start_watch(self, seconds: float) -> None:
        self._stop_watch()
        self._watch = self.loop.call_later(seconds, self._expire, self.transport.get_write_buffer_size())

    def _stop_watch(self) -> None:
        if self._watch:
            self._watch.cancel()

    def _expire(self, unsent_before: int) -> None:
        if 0 < self.transport.get_write_buffer_size() < unsent_before:
            self._start_watch(IDLE_SECONDS)
        else:
            self.transport.abort()  # `close` would wait for the client to read.
