"""Writes reference/api.md from the signatures and docstrings of everything in `fedwatt`.

Usage: python docs/build_api.py

Signatures are taken from the source text, so that the page is the same under every version of Python.
"""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import fedwatt

PAGE = Path(__file__).parent / "reference/api.md"
INTRODUCTION = """\
# Python API

<!-- Written by docs/build_api.py. To change this page, edit the docstrings and run that script. -->

Everything here is an attribute of `fedwatt`. Each name is imported on first use, so `import fedwatt` is quick and
works with the base install. `export` needs the [extra](../how-to/install.md) `export`, and `simulate`, `serve`,
`Service`, `Run` and `account` need `coordinator`. Without its extra, calling a name raises a `FedwattError` that says
what to install.

The [task file](task-file.md) lists the keys of `Task`, and [Write your own algorithm](../how-to/write-an-algorithm.md)
has an example of each kind of part.
"""
GROUPS = {
    "Training": "export Task simulate serve Service Run account Agent FedwattError",
    "Kinds of part": "RoundPolicy Selector DeviceTransform ServerTransform Weighting Aggregator ServerOptimizer "
    "Metric Callback",
    "What parts are given": "Part Context Candidates Round Update Version",
}
SECTION = re.compile(r"^(Args|Attributes|Raises|Returns):\n((?: {4}.*\n?)+)", re.MULTILINE)
LINE_LENGTH = 100


def as_markdown(docstring: str) -> str:
    """Turn a docstring's sections, such as "Args:", into lists."""

    def as_list(section: re.Match[str]) -> str:
        entries = re.sub(r"\n {8}", " ", section[2])
        return f"{section[1]}:\n\n" + re.sub(r"^ {4}(?:(\*{0,2}\w+): )?", bullet, entries, flags=re.MULTILINE)

    def bullet(entry: re.Match[str]) -> str:
        return f"- `{entry[1]}`: " if entry[1] else "- "

    return SECTION.sub(as_list, docstring)


def signature(name: str, function: ast.FunctionDef) -> str:
    """Return the call as a block of code, without `self`, and with one parameter a line if it is long."""
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args)).replace("=", " = ")
    returns = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    if len(name + parameters + returns) > LINE_LENGTH:
        parameters = "\n    " + re.sub(r", (?=\*|\w+:)", ",\n    ", parameters) + ",\n"
    return f"```text\n{name}({parameters}){returns}\n```"


def describe_method(owner: str, method: ast.FunctionDef) -> list[str]:
    """Return the paragraphs for a method or a property, or none if users do not call it."""
    name, docstring = f"{owner}.{method.name}", as_markdown(ast.get_docstring(method) or "")
    if method.name == "__init__":
        return [signature(owner, method), docstring] if len(method.args.args) > 1 else []
    if method.name.startswith("_") and method.name != "__call__":
        return []
    decorators = {ast.unparse(decorator) for decorator in method.decorator_list}
    if decorators & {"property", "cached_property"}:
        return [f"#### `{name}`", docstring]
    duty = "A subclass must define this." if "abstractmethod" in decorators else ""
    return [f"#### `{name}`", signature(method.name, method), docstring, duty]


def describe(name: str) -> list[str]:
    """Return the paragraphs for one function or class of `fedwatt`."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(getattr(fedwatt, name)))).body
    heading, docstring = f"### `{name}`", as_markdown(ast.get_docstring(node) or "")
    if isinstance(node, ast.FunctionDef):
        return [heading, signature(name, node), docstring]
    methods = [member for member in node.body if isinstance(member, ast.FunctionDef)]
    return [heading, docstring, *(paragraph for method in methods for paragraph in describe_method(name, method))]


def render() -> str:
    """Return the text of the page."""
    listed = {name for names in GROUPS.values() for name in names.split()}
    if differing := listed ^ set(fedwatt.__all__):
        raise SystemExit(f"{__file__}: GROUPS and fedwatt differ in {sorted(differing)}; make GROUPS list every name")
    index = [
        f"- {title}: " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        for title, names in GROUPS.items()
    ]
    paragraphs = [INTRODUCTION, "\n".join(index)]
    for title, names in GROUPS.items():
        paragraphs += [f"## {title}", *(paragraph for name in names.split() for paragraph in describe(name))]
    return "\n\n".join(paragraph.rstrip() for paragraph in paragraphs if paragraph) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
