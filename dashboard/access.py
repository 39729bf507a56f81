"""Who may reach the dashboard, and what its pages may load."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import unquote, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PARAMETER = "access_token"  # In this dashboard, plain `token` is a place in a sequence.
HEALTH_CHECK = "/_stcore/health"
# No page asks for anything from outside. With this, the browser would refuse if one did.
CONTENT_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"


class Gate:
    """ASGI middleware. `names` are the host names to answer to beside IP addresses, or None for any."""

    def __init__(self, app: ASGIApp, token: str | None, names: Collection[str] | None) -> None:
        self._app, self._names = app, names
        self._pass = None if token is None else _digest(token)
        # A browser sends a cookie to every port of a host, so each token has a cookie of its own.
        self._cookie = f"rollscope_{_digest(self._pass or '')[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = CONTENT_POLICY
            await send(message)

        is_open = scope["type"] == "lifespan" or scope["path"] == HEALTH_CHECK
        answer = None if is_open else self._intercept(HTTPConnection(scope))
        if answer is None:
            await self._app(scope, receive, send_with_policy)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await answer(scope, receive, send)

    def _intercept(self, request: HTTPConnection) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if self._names is not None and not _is_known(host, self._names):
            advice = "Open it as localhost or by its IP address, or start it with a token."
            return PlainTextResponse(f"This dashboard does not answer to that host name. {advice}", 403)
        # Streamlit would ask a public service for this machine's address, to judge an origin that it does not know.
        if origin is not None and origin.partition("://")[2] != host:
            return PlainTextResponse(
                "Other sites may not use this dashboard. A proxy must pass on the Host header.", 403
            )
        if self._pass is None:
            return None
        # A token is pasted as it is, and a form's encoding would read each + in it as a space.
        pasted = dict(pair.partition("=")[::2] for pair in request.url.query.split("&")).get(PARAMETER, "")
        spellings = (request.query_params.get(PARAMETER, ""), unquote(pasted), pasted)
        if any(hmac.compare_digest(_digest(spelling), self._pass) for spelling in spellings):
            return self._admit(request, self._pass)
        if hmac.compare_digest(request.cookies.get(self._cookie, "").encode(), self._pass.encode()):
            return None
        advice = f"Add ?{PARAMETER}=... to the address, once. Write any & in it as %26, and any # as %23."
        return PlainTextResponse(f"This dashboard needs its token. {advice}", 401)

    def _admit(self, request: HTTPConnection, value: str) -> Response:
        """The token leaves the address, so that a copied link does not give it away."""
        query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != PARAMETER])
        response = RedirectResponse(f"./{request.url.path.rpartition('/')[2]}?{query}".removesuffix("?"), 303)
        response.set_cookie(self._cookie, value, httponly=True, samesite="lax")
        return response


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _is_known(host: str, names: Collection[str]) -> bool:
    """A page of another site can point a name of its own at this machine, but cannot take on an IP address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
