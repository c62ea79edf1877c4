"""Our transport, against servers on loopback that send exactly the bytes of each test."""

import asyncio
import datetime
import gzip
import re
import ssl
from contextlib import asynccontextmanager, suppress

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from endstop.models import register_endpoint
from endstop.models.http.transport import DirectTransport
from tests.models.harness import ask, close_clients
from tests.support.provider import Provider, say

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"content-length: 5\r\n\r\nhello"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"
ZIPPED = gzip.compress(b"hello", mtime=0)


@asynccontextmanager
async def serving(response, *, hangs_up=False, reads_body=True, tls=None, timeout=None):
    """A client, and for each connection the bodies that the server has read on it."""
    connections, writers = [], []

    async def converse(reader, writer):
        connections.append(bodies := [])
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError, OSError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                if reads_body:
                    bodies.append(await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1])))
                writer.write(response)
                if hangs_up:
                    writer.close()
                if hangs_up or not reads_body:
                    return

    server = await asyncio.start_server(converse, "127.0.0.1", 0, ssl=tls)
    url = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{server.sockets[0].getsockname()[1]}"
    try:
        async with httpx2.AsyncClient(transport=DirectTransport(), base_url=url, timeout=timeout) as client:
            yield client, connections
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()


@pytest.mark.parametrize(
    ("response", "hangs_up", "is_reused"),
    [
        (HELLO, False, True),
        (CHUNKED + b"2\r\nhe\r\n3;x=y\r\nllo\r\n0\r\ntrailer: 1\r\n\r\n", False, True),
        (b"HTTP/1.1 100 Continue\r\ncontent-encoding: gzip\r\n\r\n" + HELLO, False, True),
        (b"HTTP/1.1 200 OK\ncontent-length: 5\n\nhello", False, True),
        (OK + b"content-encoding: gzip\r\ncontent-length: %d\r\n\r\n%s" % (len(ZIPPED), ZIPPED), False, True),
        (OK + b"connection: close\r\ncontent-length: 5\r\n\r\nhello", False, False),
        (b"HTTP/1.0 200 OK\r\n\r\nhello", True, False),
        (HELLO, True, False),
        (HELLO + OK + b"content-length: 5\r\n\r\nstray", False, False),
    ],
)
async def test_each_framing_is_read_and_only_a_clean_connection_is_used_again(response, hangs_up, is_reused):
    async with serving(response, hangs_up=hangs_up) as (client, connections):
        assert [(await client.post("/", content=body)).text for body in (b"1", b"2")] == ["hello", "hello"]
        assert connections == ([[b"1", b"2"]] if is_reused else [[b"1"], [b"2"]])


@pytest.mark.parametrize(
    ("response", "hangs_up"),
    [
        (b"", True),
        (HELLO[:-1], True),
        (CHUNKED + b"5\r\nhello\r\n", True),
        (b"SSH-2.0\r\n", False),
        (OK + b"long: " + b"x" * 1_000_000, False),
        (CHUNKED + b"0\r\nlong: " + b"x" * 1_000_000, False),
    ],
    ids=["nothing", "short", "no last chunk", "not HTTP", "endless header", "endless trailer"],
)
async def test_a_broken_response_is_an_error(response, hangs_up):
    async with serving(response, hangs_up=hangs_up) as (client, _):
        with pytest.raises(httpx2.RemoteProtocolError):
            await client.post("/")


@pytest.mark.parametrize("response", [b"", HELLO[:-1]])
async def test_a_silent_server_times_out(response):
    async with serving(response, timeout=httpx2.Timeout(None, read=0.05)) as (client, _):
        with pytest.raises(httpx2.ReadTimeout):
            await client.post("/")


async def test_a_server_that_takes_nothing_times_out():
    async with serving(b"", reads_body=False, timeout=httpx2.Timeout(None, write=0.05)) as (client, _):
        with pytest.raises(httpx2.WriteTimeout):
            await client.post("/", content=bytes(30_000_000))


async def test_a_refusal_that_comes_before_the_request_is_sent_is_heard():
    async with serving(b"HTTP/1.1 413 -\r\ncontent-length: 0\r\n\r\n", reads_body=False) as (client, connections):
        assert [(await client.post("/", content=bytes(30_000_000))).status_code for _ in range(2)] == [413, 413]
        assert len(connections) == 2


async def test_a_response_that_was_left_unread_does_not_reach_the_next_request():
    async with serving(HELLO[:-1]) as (client, connections):
        for _ in range(2):
            async with client.stream("POST", "/"):
                pass
        assert len(connections) == 2


async def test_a_header_cannot_hold_a_line_break_and_its_value_is_not_shown():
    async with serving(HELLO) as (client, connections):
        with pytest.raises(httpx2.LocalProtocolError) as raised:
            await client.post("/", headers={"x-key": "secret\r\nother: 1"})
        assert ("secret" in str(raised.value), connections) == (False, [])


def certified(name, path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + private)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path)
    return context


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_large_bodies_pass_both_ways_over_tls(tmp_path, monkeypatch, hangs_up):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
    large, tls = bytes(range(256)) * 8_000, certified("localhost", tmp_path / "own.pem")
    response = OK + (b"" if hangs_up else b"content-length: %d\r\n" % len(large)) + b"\r\n" + large
    async with serving(response, tls=tls, hangs_up=hangs_up) as (client, connections):
        assert [(await client.post("/", content=large)).content == large for _ in range(2)] == [True, True]
        assert [bodies.count(large) for bodies in connections] == ([1, 1] if hangs_up else [2])


@pytest.mark.parametrize(("name", "trusted"), [("localhost", "other.pem"), ("elsewhere.test", "own.pem")])
async def test_nothing_is_sent_to_a_server_whose_certificate_is_wrong(tmp_path, monkeypatch, name, trusted):
    certified("localhost", tmp_path / "other.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / trusted))
    async with serving(HELLO, tls=certified(name, tmp_path / "own.pem")) as (client, connections):
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await client.post("/")
        assert not any(connections)


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_model_elsewhere_is_called_through_the_environments_proxy(monkeypatch, api):
    with Provider() as proxy:
        for name, value in {"http_proxy": proxy.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        proxy.script(say("Hello."))
        register_endpoint("far", base_url="http://model.invalid" + ("/v1" if api == "chat" else ""), api=api)
        try:
            assert (await ask("far/m")).turn.text == "Hello."
        finally:
            await close_clients()
