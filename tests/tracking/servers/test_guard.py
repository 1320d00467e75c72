"""Who gets past the guard, with a small server behind it."""

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from keepbest.tracking.servers import passwords
from keepbest.tracking.servers.guard import Guard

HERE, SOCKET, NEXT = "http://127.0.0.1:4200", "ws://127.0.0.1:4200/socket", "http://127.0.0.1:5000/next"
CREDENTIALS = "keepbest-up:made-up"
RIGHT = {"Authorization": "Basic a2VlcGJlc3QtdXA6bWFkZS11cA=="}


@pytest.fixture
def reached():
    return []


@pytest.fixture
def client(reached):
    def page(request):
        reached.append(request.url.path)
        return PlainTextResponse("inside")

    async def socket(websocket):
        reached.append("socket")
        await websocket.accept("prefect")
        await websocket.send_json([await websocket.receive_json(), await websocket.receive_json()])

    app = Starlette(routes=[WebSocketRoute("/socket", socket), Route("/{path:path}", page, methods=["GET", "POST"])])
    passwords.renew(passwords.ticket_file())
    return TestClient(
        Guard(app, CREDENTIALS, "/health", str(passwords.ticket_file()), NEXT), HERE, follow_redirects=False
    )


@pytest.mark.parametrize(
    "given",
    [b"", b"Basic", b"Basic ", b"Basic a2VlcGJlc3QtdXA6", b"Bearer a2VlcGJlc3QtdXA6bWFkZS11cA==", b"Basic \xe9\xff"],
)
def test_a_request_without_the_password_is_told_how_to_get_it(client, reached, given):
    for method, path in ("GET", "/"), ("POST", "/api/runs"), ("POST", "/health"), ("GET", "/api/x/health"):
        reply = client.request(method, path, headers={b"Authorization": given} if given else {})
        assert reply.status_code == 401 and "keepbest env" in reply.text
        assert reply.headers["WWW-Authenticate"].startswith("Basic ")
    assert not reached and client.get("/health").text == "inside"


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {}, 200),
        ("POST", {"Origin": HERE, "Sec-Fetch-Site": "same-origin"}, 200),
        ("POST", {"Origin": "http://localhost:9000", "Host": "localhost:9000"}, 200),  # A tunnel.
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),  # A link.
        ("POST", {"Origin": "https://elsewhere.invalid"}, 403),
        ("POST", {"Origin": "http://127.0.0.1:8888"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("OPTIONS", {"Origin": "http://localhost:4200", "Access-Control-Request-Method": "POST"}, 403),
        ("POST", {"Origin": "http://127.0.0.1.invalid:4200", "Host": "127.0.0.1.invalid:4200"}, 403),
        ("POST", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
    ],
)
def test_another_origin_may_only_link_even_with_the_password(client, reached, method, headers, status):
    assert client.request(method, "/api/runs", headers=RIGHT | headers).status_code == status
    assert bool(reached) == (status == 200)


def test_a_link_holds_no_password_sets_no_cookie_and_works_once(client):
    link = passwords.link(HERE)
    assert "made-up" not in link and passwords.ticket_file().stat().st_mode & 0o777 == 0o600
    for wrong in link[:-1], link.partition("=")[0] + "=", link.partition("?")[0], link + "é":
        assert client.get(wrong).status_code == 401
    reply = client.get(link)
    assert reply.headers["Location"] == f"http://{CREDENTIALS}@127.0.0.1:4200{passwords.SIGN_IN}"
    assert "Set-Cookie" not in reply.headers
    assert client.get(passwords.SIGN_IN, headers=RIGHT).headers["Location"] == NEXT
    assert client.get(link).status_code == 401
    assert client.get(passwords.link(HERE)).status_code == 303


@pytest.mark.parametrize(("headers", "first"), [(RIGHT, {"token": None}), ({}, {"type": "auth", "token": CREDENTIALS})])
def test_a_websocket_gives_the_password_in_its_header_or_its_first_message(client, headers, first):
    with client.websocket_connect(SOCKET, ["prefect"], headers=dict(headers)) as socket:
        socket.send_json(first)
        socket.send_json("second")
        assert socket.receive_json() == [first, "second"]


@pytest.mark.parametrize(
    ("protocols", "headers", "first"),
    [
        *((["prefect"], {}, text) for text in ('{"token": "wrong"}', '{"token": null}', "{}", "[]", "no JSON", b"\0")),
        (["prefect"], {}, '{"token": "\\ud800"}'),
        ([], {}, f'{{"token": "{CREDENTIALS}"}}'),
        (["prefect"], RIGHT | {"Origin": "http://127.0.0.1:8888"}, f'{{"token": "{CREDENTIALS}"}}'),
    ],
)
def test_any_other_websocket_never_reaches_the_server(client, reached, protocols, headers, first):
    with (
        pytest.raises(WebSocketDisconnect),
        client.websocket_connect(SOCKET, protocols, headers=dict(headers)) as socket,
    ):
        socket.send_text(first) if isinstance(first, str) else socket.send_bytes(first)
        socket.send_json("second")
        socket.receive_json()
    assert not reached
