"""Template rendering and security headers.

The stylesheet and the script are inline, and the Content Security Policy allows them by hash. The
token form therefore needs no unauthenticated route.
"""

import base64
import hashlib
import time
from functools import cache
from importlib.resources import files
from itertools import batched

from aiohttp import web
lazy import jinja2

from qomax_server import formatting
from qomax_server.monitor.page.fields import round_float_text
from qomax_server.monitor.page.legend import get_color_class
from qomax_server.time_slicing import TimeSlicer

_FRAGMENTS_PER_STEP = 200


async def render_page(template_name: str, *, status: int = 200, **context: object) -> web.Response:
    """Render a template as an HTML response."""
    html = await render_template(template_name, is_report=False, **context)
    return create_response(html, "text/html", status)


async def render_template(template_name: str, **context: object) -> str:
    """Render a template without blocking the event loop."""
    fragment_stream = get_template(template_name).generate(context, now=time.time())
    fragments: list[str] = []
    time_slicer = TimeSlicer()
    for step_fragments in batched(fragment_stream, _FRAGMENTS_PER_STEP, strict=False):
        fragments += step_fragments
        await time_slicer.yield_if_due()
    return "".join(fragments)


def create_response(text: str, content_type: str, status: int = 200) -> web.Response:
    return web.Response(status=status, text=text, content_type=content_type, headers=_get_headers())


def get_template(name: str) -> jinja2.Template:
    return _get_environment().get_template(name)


def compile_templates() -> None:
    _get_headers()  # This reads the assets.
    for name in _get_environment().list_templates():
        get_template(name)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        # Templates are not type-checked, so a renamed attribute must raise an error.
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "get_color_class": get_color_class,
        "get_content_policy": _get_content_policy,
        "read_script": _read_script,
        "read_asset": _read_asset,
    }
    environment.filters |= {
        "escape_and_truncate": formatting.escape_and_truncate,
        "format_count": formatting.format_count,
        "format_number": formatting.format_number,
        "shorten_name": formatting.shorten_name,
        "round_float_text": round_float_text,
        "format_time": lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds)),
        "format_integer": "{:,}".format,
        "format_percent": "{:.1%}".format,
        # Clock skew between the store and this server can make a duration negative.
        "format_duration": lambda seconds: formatting.format_duration(max(0, seconds)),
    }
    return environment


@cache
def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _read_script(*, is_report: bool) -> str:
    """Return the page's script. A report's has no code that contacts a server."""
    names = ("tables.js", "trials.js", "views.js", *(() if is_report else ("refresh.js",)))
    return "\n".join(map(_read_asset, names))


def _hash_source(source: str) -> str:
    digest = hashlib.sha256(source.encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"


@cache
def _get_content_policy(*, is_report: bool) -> str:
    return (
        f"default-src 'none'; style-src '{_hash_source(_read_asset('style.css'))}'; "
        f"script-src '{_hash_source(_read_script(is_report=is_report))}'; img-src data:; "
        "base-uri 'none'"
    )


@cache
def _get_headers() -> frozendict[str, str]:
    content_security_policy = (
        f"{_get_content_policy(is_report=False)}; connect-src 'self'; form-action 'self'; "
        "frame-ancestors 'none'"
    )
    return frozendict(
        {
            "Content-Security-Policy": content_security_policy,
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }
    )
