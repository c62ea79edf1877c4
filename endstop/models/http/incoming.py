"""One response, from its bytes as they arrive."""

import httptools
import httpx2

# With more bytes than this unread, the connection stops reading until they are taken.
MOST_UNREAD = 2**18


class Incoming:
    """It does no I/O. The methods named `on_...` are the parser's callbacks."""

    def __init__(self) -> None:
        # It is 0 until all the headers have come.
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.pieces: list[bytes] = []
        self.unread = 0
        self.has_ended = self.keeps_alive = False
        self.error: httpx2.TransportError | None = None
        self.on_body = self.pieces.append
        self._parser = httptools.HttpResponseParser(self)
        # These matter to a proxy, which must agree with others on where a message ends. Small servers need them.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    @property
    def needs_reader(self) -> bool:
        """Whether nothing more is to be received for now."""
        return self.has_ended or self.unread > MOST_UNREAD

    def feed(self, data: memoryview) -> None:
        self.unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail(httpx2.RemoteProtocolError(f"The response is not valid HTTP: {error}"))

    def take(self) -> bytes:
        """The body's bytes since the last time."""
        body, self.unread = b"".join(self.pieces), 0
        self.pieces.clear()
        return body

    def fail(self, error: httpx2.TransportError) -> None:
        """A response that is already whole stays so, but its connection isn't used again."""
        self.keeps_alive = False
        if not self.has_ended:
            self.has_ended, self.error = True, error

    def disconnect(self, cause: Exception | None) -> None:
        if cause:
            self.fail(httpx2.ReadError(str(cause)))
        elif not self.status:
            self.fail(httpx2.RemoteProtocolError("The server hung up without sending a response."))
        elif any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers):
            self.fail(httpx2.RemoteProtocolError("The server hung up before its response was whole."))
        else:  # With no other framing, this is how a body ends.
            self.has_ended, self.keeps_alive = True, False

    def on_message_begin(self) -> None:
        if self.has_ended:
            raise ValueError("A second response to one request.")  # This stops the parser, and `feed` hears of it.
        self.headers.clear()  # Those of an interim response, such as 100 Continue.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self.has_ended, self.keeps_alive = True, self._parser.should_keep_alive()
