"""Access control for the HTTP port."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from qomax_server.config import ServerConfig, is_loopback
from qomax_server.monitor.page.rendering import render_page

HEALTH_PATH = "/healthz"


def create_auth_middleware(config: ServerConfig) -> Middleware:
    """Return middleware that checks the client certificate, the token and the `Host` header."""
    requires_certificate = bool(config.tls and config.tls.client_ca)

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == HEALTH_PATH:
            return await handler(request)
        # The TLS handshake verifies a client certificate if one is sent, but does not require one.
        if requires_certificate and not request.get_extra_info("peercert"):
            raise web.HTTPForbidden(text="A client certificate is required.\n")
        authorization = request.headers.get("Authorization", "")
        if config.tokens and not config.tokens.validate_header(authorization):
            return await _build_unauthorized_response(request)
        # Prevent DNS rebinding: another site can resolve its host name to the loopback address.
        if not (config.tokens or config.no_auth or _has_loopback_host(request)):
            raise web.HTTPForbidden(
                text="Without a token, the Host header must be localhost or a loopback address.\n"
            )
        return await handler(request)

    return authorize_request


async def _build_unauthorized_response(request: web.Request) -> web.Response:
    if "text/html" in request.headers.get("Accept", ""):
        is_token_invalid = "Authorization" in request.headers
        response = await render_page("token.html", status=401, is_token_invalid=is_token_invalid)
    else:
        response = web.Response(
            status=401, text="Send the token as 'Authorization: Bearer TOKEN'.\n"
        )
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _has_loopback_host(request: web.Request) -> bool:
    try:
        return is_loopback(request.url.host or "")
    except ValueError:
        return False
