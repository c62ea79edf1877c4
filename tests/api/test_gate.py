"""What a request passes before any route: its host, its credentials, and the size of its body."""

import asyncio
import json

import pytest
from fastapi import HTTPException

from endstop import ConfigError
from endstop.api import Principal, create_app, gate, room
from endstop.api.routes import pages
from tests.api.agents import inline
from tests.api.harness import TOKEN

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize("options", [{}, {"token": ""}, {"token": "two words"}, {"auth": "module:function"}], ids=str)
def test_an_app_that_could_authenticate_nobody_is_refused(options):
    with pytest.raises(ConfigError):
        create_app(**options)


async def test_an_auth_function_that_fails_lets_nobody_in(api, caplog):
    async def later():
        return Principal("later")

    def auth(request):
        match request.headers.get("x-key"):
            case "raises":
                raise KeyError("the secret")
            case "refuses":
                raise HTTPException(403, "Your plan has lapsed.")
            case "later":
                return later()
        return {"good": Principal("ann"), "true": True, "dict": {"name": "ann"}}.get(request.headers.get("x-key"))

    http = api(auth=auth, token=None).caller(None)
    wanted = {"good": 200, "later": 200, "unknown": 401, "refuses": 403, "raises": 503, "true": 503, "dict": 503}
    answers = {key: await http.get("/v1/me", headers={"X-Key": key}) for key in wanted}
    assert {key: answer.status_code for key, answer in answers.items()} == wanted
    assert "the secret" in caplog.text and "the secret" not in answers["raises"].text
    # A browser may add such credentials by itself, so a page elsewhere must not be able to use them.
    for headers, status in (({}, 404), ({"Origin": "http://localhost:1"}, 403), ({"Cookie": "theirs=1"}, 403)):
        assert (await http.post("/v1/runs/none/cancel", headers={"X-Key": "good"} | headers)).status_code == status


async def test_the_cookie_works_on_any_replica_and_only_for_the_consoles_own_pages(api):
    browser, replica = api().caller(None), api().url
    assert (await browser.post("/v1/session", json={"token": "wröng"})).status_code == 401
    as_form = await browser.post("/v1/session", content=json.dumps({"token": "acme"}))
    assert as_form.status_code == 422 and not browser.cookies
    signed_in = await browser.post("/v1/session", json={"token": "acme"})
    assert signed_in.headers["set-cookie"].endswith("; HttpOnly; SameSite=strict")
    assert (await browser.ok("GET", f"{replica}/v1/me"))["name"] == "ann"

    ours = {"X-Endstop": "1", "Sec-Fetch-Site": "same-origin"}
    for headers, status in ((ours, 404), ({}, 403), (ours | {"Sec-Fetch-Site": "same-site"}, 403)):
        assert (await browser.post("/v1/runs/none/cancel", headers=headers)).status_code == status
    assert (await browser.get("/v1/me", headers={"Sec-Fetch-Site": "same-site"})).status_code == 403
    assert (await browser.get("/v1/me", headers={"Authorization": "Bearer wrong"})).status_code == 401
    preflight = await browser.options("/v1/runs", headers={"Origin": "http://127.0.0.1:1"})
    assert not any(name.startswith("access-control") for name in preflight.headers)

    assert (await browser.delete("/v1/session")).status_code == 204
    assert (await browser.get("/v1/me")).status_code == 401
    assert (await browser.get("/v1/me", headers={"Cookie": "endstop_session=_w!"})).status_code == 401
    over_tls = await browser.post("/v1/session", json={"token": TOKEN}, headers={"Origin": "https://127.0.0.1"})
    assert "Secure" in over_tls.headers["set-cookie"]


async def test_only_pages_are_open_and_only_to_known_hosts(api, monkeypatch, tmp_path):
    (folder := tmp_path / "console").mkdir()
    for file in (folder / "index.html", folder / "app.js", tmp_path / "outside.js"):
        file.write_text(file.name)
    monkeypatch.setattr(pages, "CONSOLE", folder)
    http = api(hosts=["127.0.0.1", "::1", "Agents.test"]).caller(None)
    index, script = await http.get("/"), await http.get("/console/app.js")
    assert (index.text, index.headers["content-security-policy"]) == ("index.html", pages.POLICY)
    assert script.headers["content-type"].startswith("text/javascript")
    assert await http.ok("GET", "/health") == {"state": "serving"}
    for path, status in (("/console/..%2Foutside.js", 404), ("/console/%2E%2E/v1/me", 404), ("/v1/nothing", 401)):
        assert (await http.get(path)).status_code == status
    for host, status in (("[::1]:80", 200), ("agents.test", 200), ("other.test", 403), ("127.0.0.1.other.test", 403)):
        assert (await http.get("/", headers={"Host": host})).status_code == status


async def test_a_body_is_measured_after_authentication_and_before_it_is_parsed(api, monkeypatch):
    async def chunks(count):
        for _ in range(count):
            yield b"[" * 1_000

    http, nobody = (served := api(max_body_bytes=50_000)).caller(), served.caller(None)
    for caller, status in ((nobody, 401), (http, 413)):
        for body in (b"[" * 50_001, chunks(51)):
            assert (await caller.post("/v1/runs", content=body, headers=JSON)).status_code == status
    assert (await nobody.post("/v1/session", content=chunks(9), headers=JSON)).status_code == 413

    largest = inline(b"\0" * (await http.ok("GET", "/v1/me"))["limits"]["file_bytes"])
    assert "not a PNG" in (await http.post("/v1/runs", json={"agent": "desk", "input": [largest]})).json()["detail"]
    for body in (chunks(50), b'{"agent": "desk", "input": "\\ud800"}', b'{"context": {"n": NaN}}', b"\xff"):
        refused = await http.post("/v1/runs", content=body, headers=JSON)
        assert refused.status_code == 422 and "isn't valid JSON" in refused.json()["detail"]
    unknown = await http.post("/v1/runs", json={"agent": "desk", "input": "Go.", "lables": {}})
    assert unknown.json() == {"detail": "body.lables: Extra inputs are not permitted", "code": "invalid"}

    wrong = await http.post("/v1/runs", json={"agent": "desk", "input": [3]})
    assert wrong.json()["detail"].startswith("body.input: It is text, an object")
    monkeypatch.setattr(gate, "MOST_VALUES", 100)
    assert (await http.post("/v1/runs", json={"agent": "desk", "input": [{}] * 50})).status_code == 413

    monkeypatch.setattr(room, "LONGEST_SILENCE", 0.05)
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    writer.write(b"POST /v1/session HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()


@pytest.mark.parametrize(
    "origins",
    [
        "https://a.example",
        ["*"],
        ["null"],
        ["a.example"],
        ["https://a.example/"],
        ["https://*.example"],
        ["https://a.example:443"],
    ],
    ids=str,
)
def test_an_origin_that_is_too_wide_or_could_never_match_is_refused(origins):
    with pytest.raises(ConfigError, match="origin"):
        create_app(token=TOKEN, origins=origins)
