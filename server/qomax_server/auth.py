"""Bearer-token validation."""

import hmac

from qomax_server.errors import InvalidArgument


class TokenSet:
    """The accepted bearer tokens. Blank tokens are ignored, and an empty set is falsy."""

    def __init__(self, *tokens: str | None) -> None:
        self._tokens = [token.strip().encode() for token in tokens if token and token.strip()]
        if not all(32 <= byte < 127 for token in self._tokens for byte in token):
            raise InvalidArgument("token: must be printable ASCII")

    def __bool__(self) -> bool:
        return bool(self._tokens)

    def validate_header(self, authorization: str) -> bool:
        """Return whether the `Authorization` header value carries an accepted token."""
        scheme, _, token = authorization.partition(" ")
        encoded_token = token.encode(errors="replace")
        return scheme.lower() == "bearer" and any(
            hmac.compare_digest(encoded_token, expected) for expected in self._tokens
        )
