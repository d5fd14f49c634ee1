"""The frame of every page: its templates, and the styles and scripts that go inside it."""

import base64
import hashlib
from functools import cache
from importlib import resources

import jinja2
from markupsafe import Markup

from ibwire.cli.render.style import printable
from ibwire.errors import Error
from ibwire.units import counted, format_duration

_STATIC = resources.files(__package__) / "static"


def render_page(template: str, **context: object) -> str:
    """`template` extends page.html."""
    return _environment().get_template(template).render(context)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(counted=counted, duration=format_duration, thousands="{:,}".format)
    style = "\n".join(map(_static, ["uPlot.min.css", "page.css"]))
    script = "\n".join(map(_static, ["uPlot.iife.js", "tables.js", "charts.js", "sweeps.js"]))
    # Only this style and this script may run, and nothing may be fetched.
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    environment.globals.update(style=Markup(style), script=Markup(script), policy=policy)
    return environment


def _visible(value: object) -> object:
    """Escaping leaves control characters and direction marks alone."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _static(name: str) -> str:
    """Read a style or a script. setup.py adds uPlot's, so a clone that was never installed lacks them."""
    if not (file := _STATIC / name).is_file():
        raise Error(f"{file} is missing: install ibwire again with pip")
    return file.read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
