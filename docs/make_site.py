"""Gather the site's pages in build/docs, for Zensical to render: `make docs`.

The manual keeps its paths there, so its relative links work both in the repository and on the site.
"""

import inspect
import re
import shutil
import typing
from pathlib import Path
from typing import Any

import griffe
import typer
from typer.cli import get_docs_for_click

import rollcast
from rollcast.cli.app import build_app

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "build/docs"
# Code is matched too, so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|(?<=\]\()(?P<link>[^)#:\s]+)(?=[)#])", re.M | re.S)
COPIED = {".gif", ".ipynb", ".jpg", ".png", ".svg"}
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"
# A public name goes on the first page that has a prefix of its module.
REFERENCE = {
    "collectors": ("Python: vector envs and collectors", ("rollcast.collectors", "rollcast.sb3")),
    "algorithms": (
        "Python: algorithms and networks",
        ("rollcast.algorithms", "rollcast_config", "rollcast_learner", "rollcast_policy"),
    ),
    "training": ("Python: training and results", ("rollcast",)),
}


def write(name: str, text: str) -> None:
    (PAGES / name).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / name).write_text(text, "utf-8")


def gather(path: Path) -> str:
    """Add a file or a folder to the site, with all that it links to. Returns the suffix that links need."""
    name = path.resolve().relative_to(ROOT).as_posix()
    suffix = "" if path.suffix in {".md", *COPIED} else ".md"
    if (PAGES / (name + suffix)).exists():
        return suffix
    write(name + suffix, "")  # pages link to each other in circles
    if path.suffix in COPIED:
        shutil.copyfile(path, PAGES / name)
        return suffix

    def follow(match: re.Match[str]) -> str:
        return match["link"].rstrip("/") + gather(path.parent / match["link"]) if match["link"] else match[0]

    if path.is_dir():
        files = sorted(
            file.name for file in path.iterdir() if file.name[0] not in "._" and file.name != "build"
        )
        text = "".join(f"- [`{file}`]({path.name}/{file})\n" for file in files)
    else:
        text = path.read_text("utf-8")
    if suffix and path.is_file():
        text = f"````{path.suffix[1:]}\n{text}\n````\n"
    else:
        text = CODE_OR_LINK.sub(follow, text)
    write(name + suffix, f"{UNSEARCHED}# {name}\n\n{text}" if suffix else text)
    return suffix


def public_names() -> dict[str, str]:
    """The module of each public name, and of each class that a public function returns."""
    values = {f"rollcast.{name}": getattr(rollcast, name) for name in rollcast.__all__}
    for function in list(filter(inspect.isfunction, values.values())):
        returned = typing.get_type_hints(function).get("return")
        for kind in typing.get_args(returned) or [returned]:
            if (
                inspect.isclass(kind)
                and kind.__module__.startswith("rollcast")
                and kind not in values.values()
            ):
                values[f"{kind.__module__}.{kind.__name__}"] = kind
    return {name: value.__module__ for name, value in values.items()} | {
        "rollcast.sb3.VecEnv": "rollcast.sb3"
    }


def directive(name: str) -> str:
    """For mkdocstrings. A class that is not exported has no documented base, so it shows what it inherits."""
    return f"\n::: {name}\n" + "    options: {inherited_members: true}\n" * (name.count(".") > 1)


class ExpandGroups(griffe.Extension):
    """Gives a function under `with_groups` the parameters that its callers see, with their flags' help."""

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        if not any(str(decorator.value) == "with_groups" for decorator in func.decorators):
            return
        assert func.docstring
        parameters = inspect.signature(griffe.dynamic_import(func.path)).parameters.values()
        func.parameters = griffe.Parameters()
        missing = ""
        for parameter in parameters:
            kind, flag = parameter.annotation, None
            if typing.get_origin(kind) is typing.Annotated:
                kind, flag = typing.get_args(kind)
            func.parameters.add(
                griffe.Parameter(
                    parameter.name,
                    annotation=re.sub(r"\b(\w+\.)+(?=\w)", "", inspect.formatannotation(kind)),
                    kind=griffe.ParameterKind[parameter.kind.name.lower()],
                    default=None if parameter.default is parameter.empty else repr(parameter.default),
                )
            )
            if flag and f"\n    {parameter.name}: " not in func.docstring.value:
                missing += f"\n    {parameter.name}: {flag.details['help']}"
        if missing:
            before, _, after = func.docstring.value.partition("\n\nArgs:")
            func.docstring.value = f"{before}\n\nArgs:{missing}{after}"


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        gather(page)
    command = typer.main.get_command(build_app())
    commands = get_docs_for_click(obj=command, ctx=typer.Context(command), name="rollcast", title="Commands")
    # The page has a table of contents, so it needs no list of the commands.
    write("reference/commands.md", re.sub(r"\*\*Commands\*\*:.*?(?=##)", "", commands, flags=re.S))
    names = public_names()
    for page, (title, prefixes) in REFERENCE.items():
        own = [name for name, module in names.items() if module.startswith(prefixes)]
        names = {name: module for name, module in names.items() if name not in own}
        write(f"reference/{page}.md", f"# {title}\n" + "".join(map(directive, own)))


if __name__ == "__main__":
    main()
