"""What stands in front of each server that keepbest starts: it wants the password, and refuses other origins.

Browsers use HTTP's basic authentication too, and no cookie. They keep such a password for one port, whereas they
would send a cookie to every server on 127.0.0.1, another account's included.
"""

import asyncio
import base64
import contextlib
import hmac
import json
import re
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers, QueryParams
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keepbest.tracking.servers import passwords

_WANTED = (
    'This server of keepbest wants its password. For a shell, run: eval "$(keepbest env)". '
    'For a browser, "keepbest env --link" prints a link that works once.'
)
_FOREIGN = "This server of keepbest answers only its own pages, at 127.0.0.1 or localhost."
_GREETING_SECONDS = 60


@dataclass(frozen=True, repr=False)
class Guard:
    app: ASGIApp
    credentials: str  # As "user:password".
    health: str  # This path only says that the server runs, so it is open.
    ticket: str | None = None  # The file with the ticket that signs one browser in.
    onward: str | None = None  # Where a browser goes once it has signed in here.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await self._answerer(scope)(scope, receive, send)
        elif _is_foreign(scope):
            await send({"type": "websocket.close"})
        elif self._has_password(scope):
            await self.app(scope, receive, send)
        else:
            await self._hear_password(scope, receive, send)

    def _answerer(self, scope: Scope) -> ASGIApp:
        if _is_foreign(scope):
            return JSONResponse({"detail": _FOREIGN}, 403)
        if scope["path"] == passwords.SIGN_IN and (redirect := self._sign_in(scope)):
            return redirect
        if self._has_password(scope) or (scope["method"], scope["path"]) == ("GET", self.health):
            return self.app
        return JSONResponse({"detail": _WANTED}, 401, {"WWW-Authenticate": 'Basic realm="keepbest"'})

    def _has_password(self, scope: Scope) -> bool:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "basic" and _same(given, base64.b64encode(self.credentials.encode()).decode())

    def _sign_in(self, scope: Scope) -> Response | None:
        """A browser that is sent to an address with a password in it remembers the password for that server."""
        here, given = Headers(scope=scope)["host"], QueryParams(scope["query_string"]).get("ticket")
        if given and self.ticket and _same(given, Path(self.ticket).read_text()):
            passwords.renew(Path(self.ticket))
            target = passwords.signing_in(f"http://{here}", self.credentials)
        elif self._has_password(scope):
            target = self.onward or f"http://{here}/"
        else:
            return None
        return RedirectResponse(target, 303, {"Cache-Control": "no-store"})

    async def _hear_password(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Most of Prefect's websockets give it only in their first message. The server sees nothing before that."""
        if "prefect" not in scope["subprotocols"]:
            return await send({"type": "websocket.close"})
        heard, given = [await receive()], ""
        await send({"type": "websocket.accept", "subprotocol": "prefect"})
        with contextlib.suppress(TimeoutError, LookupError, TypeError, ValueError, RecursionError):
            heard.append(await asyncio.wait_for(receive(), _GREETING_SECONDS))
            given = str(json.loads(heard[-1]["text"])["token"])
        if not _same(given, self.credentials):
            if heard[-1]["type"] != "websocket.disconnect":
                await send({"type": "websocket.close", "code": 1008, "reason": 'Run: eval "$(keepbest env)"'})
            return

        async def receive_again() -> Message:
            return heard.pop(0) if heard else await receive()

        async def send_the_rest(message: Message) -> None:
            if message["type"] != "websocket.accept":
                await send(message)

        await self.app(scope, receive_again, send_the_rest)


def _is_foreign(scope: Scope) -> bool:
    """A browser adds the password to the requests of any page. Another origin's may only link to this server."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")  # Its port may be that of a tunnel.
    if not re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", host):
        return True
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return True
    follows_a_link = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not follows_a_link


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())
