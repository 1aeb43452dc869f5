"""Print the SDK reference, rendered from the docstrings by Griffe and griffe2md."""

import re
import subprocess
import sys
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parent.parent

INTRODUCTION = """\
# SDK reference

`make docs` generates this page from the docstrings. [The Python SDK](sdk.md) is the guide.

Any method that calls the server can raise `InvalidArgument`, `Unauthenticated` or `Unavailable`.
The methods of a study or a trial raise `NotFound` if the study does not exist.
"""
OBJECT_PATHS_BY_SECTION = {
    "Blocking API": ["qomax.Client", "qomax.Study", "qomax.Trial", "qomax_server.local"],
    "asyncio API": ["qomax.AsyncClient", "qomax.AsyncStudy", "qomax.AsyncTrial"],
    "Search spaces": ["qomax.Float", "qomax.Int", "qomax.Categorical"],
    "Records": [
        "qomax.Record",
        "qomax.Status",
        "qomax.ArmStatus",
        "qomax.Duels",
        "qomax.Event",
        "qomax.Outage",
    ],
    "Errors": [
        "qomax.Error",
        "qomax.InvalidArgument",
        "qomax.NotFound",
        "qomax.Conflict",
        "qomax.DataLoss",
        "qomax.Unauthenticated",
        "qomax.Unavailable",
        "qomax.WorkerStopped",
    ],
    "Optuna": ["qomax.optuna.optimize", "qomax.optuna.to_optuna_study"],
}
TYPE_ALIAS_PATHS = [
    "qomax._arms.Arms",
    "qomax.space.Conditions",
    "qomax.space.Parameter",
    "qomax._converters.Metadata",
    "qomax._config.FilePath",
    "qomax._optimize.Objective",
    "qomax.records.Direction",
    "qomax.records.FinishReason",
    "qomax.records.State",
    "qomax.records.EventKind",
]
RENDER_CONFIG = {
    "annotations_path": "source",
    "heading_level": 3,
    "inherited_members": False,
    "members_order": "source",
    "summary": False,
}


def copy_method(source: griffe.Function, cls: griffe.Class, name: str) -> griffe.Function:
    """Copy a method of the base class to `cls`, substituting the base class's type parameter."""

    def specialize_annotation(annotation: object) -> str | None:
        text = str(annotation)
        for parameter in cls.resolved_bases[0].type_parameters:
            text = re.sub(rf"\b{parameter.name}\b", str(cls.bases[0].slice), text)
        if not cls.name.startswith("Async"):
            text = text.replace("AsyncIterator", "Iterator")
        return annotation and text

    parameters = [
        griffe.Parameter(
            parameter.name,
            annotation=specialize_annotation(parameter.annotation),
            kind=parameter.kind,
            default=parameter.default,
        )
        for parameter in source.parameters
    ]
    method = griffe.Function(
        name,
        parameters=griffe.Parameters(*parameters),
        returns=specialize_annotation(source.returns),
        lineno=source.lineno,
        parent=cls,
    )
    docstring = source.docstring.value
    if cls.name.startswith("Async"):
        method.labels = source.labels
        summary = docstring.partition("\n")[0]
        blocking_path = f"qomax.{cls.name.removeprefix('Async')}.{name}"
        link = f"[`{blocking_path}`](#{blocking_path.replace('.', '').lower()})"
        docstring = "" if name == "__init__" else f"{summary} See {link}."
    method.docstring = griffe.Docstring(
        docstring, parent=method, parser="google", parser_options=source.docstring.parser_options
    )
    return method


def resolve_members(cls: griffe.Class) -> None:
    """Replace the members of `cls` with its public methods.

    Static analysis reads `name = make_sync(Base._name)` as an attribute, so copy `Base._name`.
    """
    _ = cls.docstring.parsed  # Resolves the types of the Attributes section, before their removal.
    methods = {}
    for name, member in cls.all_members.items():
        if name == "__init__" and cls.name.endswith("Client"):
            methods[name] = copy_method(member, cls, name)
        elif name.startswith("_") or name == "from_message":
            continue
        elif member.is_function:
            methods[name] = copy_method(member, cls, name) if member.inherited else member
        elif str(member.value).startswith("make_"):
            methods[name] = copy_method(cls.all_members[f"_{name}"], cls, name)
    cls.members = methods


def format_signature(name: str, function: griffe.Function, *_: object, **__: object) -> str:
    """Return a stub definition, which Ruff can format."""
    keyword = "async def" if "async" in function.labels else "def"
    return f"{keyword} {function.signature(name=function.name, return_type=True)}: ..."


def render_object(loader: griffe.GriffeLoader, path: str) -> str:
    alias = loader.modules_collection[path]
    target = alias.final_target if alias.is_alias else alias
    if target.is_class:
        resolve_members(target)
    is_error = target.module.name == "errors"
    environment = griffe2md.prepare_env()
    environment.filters["format_signature"] = format_signature
    context = griffe2md.prepare_context(target, RENDER_CONFIG | {"show_bases": is_error})
    markdown = environment.get_template(f"{target.kind.value}.md.jinja").render(**context)
    return markdown.replace(f"`{target.path}", f"`{path}")


def render_reference() -> str:
    loader = griffe.GriffeLoader(
        search_paths=[ROOT / "client", ROOT / "server"],
        docstring_parser="google",
        docstring_options={"ignore_init_summary": True},
        allow_inspection=False,
    )
    exported_paths = {f"qomax.{name}" for name in loader.load("qomax").exports}
    if missing_paths := exported_paths.difference(*OBJECT_PATHS_BY_SECTION.values()):
        sys.exit(f"OBJECT_PATHS_BY_SECTION lacks {sorted(missing_paths)}")
    loader.load("qomax_server")

    blocks = [INTRODUCTION]
    for section, paths in OBJECT_PATHS_BY_SECTION.items():
        blocks += [f"## {section}", *(render_object(loader, path) for path in paths)]
    type_aliases = "\n".join(loader.modules_collection[path].source for path in TYPE_ALIAS_PATHS)
    blocks += ["## Type aliases", f"```python\n{type_aliases}\n```\n"]
    markdown = "\n\n".join(blocks)
    # griffe2md links every type to a dotted anchor, which exists only on a MkDocs site.
    markdown = re.sub(r"\[([\w*]+)\]\(#[\w.]+\)", r"\1", markdown)
    markdown = re.sub(r"<code>(.*?)</code>", r"`\1`", markdown)
    markdown = markdown.replace("- ****", r"- **\*\*")  # Escapes the prefix of `**options`.
    markdown = re.sub(r"\n{3,}", "\n\n", markdown)
    return subprocess.check_output(
        [sys.executable, "-m", "ruff", "format", "--stdin-filename", "sdk-reference.md"],
        input=markdown,
        cwd=ROOT,
        text=True,
    )


if __name__ == "__main__":
    sys.stdout.write(render_reference())
