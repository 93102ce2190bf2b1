"""Builds the manual as a site, in build/site, and fails on a broken link or a name that the reference lacks.

The pages are written to be read in the repository. So they are first copied to build/manual with what they
link to, and get there what only a site has: navigation, the API reference, and links to that reference.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
STAGE = BUILD / "manual"
PARTS = ["start", "guides", "operating", "reference", "background"]
MODULES = """
    state runtime runtime.cluster testing agents agents.context agents.executors agents.memory agents.messages
    agents.models agents.surfers agents.tools agents.tools.mcp teams teams.conditions service ui migrate
    pydantic_ai
"""

# Users get these from a call or an attribute, and never import them.
RETURNED = ["state.actors._calls.BoundHandler", "state.stores._actors.StoredActors"]

LINK = re.compile(r"(?<=\]\()(?![a-z]+:|#)[^)#\s]+")
# Fences, headings and links come first, so that a name inside one of them is passed over.
NAME = re.compile(r"(?ms:^ *(`{3,}).*?^ *\1 *$)|(?m:^#.*)|\[[^\]]*\]\(|`(?P<code>[^`\n]+)`")


def public_names():
    """For each module, the names that it exports and that no module before it does."""
    seen, names = set(), {}
    for module in (import_module(f"greenroom.{name}") for name in MODULES.split()):
        exported = {(name, id(getattr(module, name))) for name in module.__all__}
        names[module.__name__] = sorted(name for name, _ in exported - seen)
        seen |= exported
    return names


def link_names(text, paths):
    """Link the first mention of each class, decorator or function with a name of several words."""
    linked = set()

    def link(match):
        code = re.fullmatch(r"(@?)(\w+)(\(.*\))?", match["code"] or "")
        name = code[2] if code else ""
        # A plain word, such as `step` or `check`, may as well be a method or a command.
        if name not in paths or name in linked or (name.isalpha() and name.islower() and not code[1]):
            return match[0]
        linked.add(name)
        return f"[{match[0]}][{paths[name]}]"

    return NAME.sub(link, text)


def write(path, text):
    (STAGE / path).parent.mkdir(parents=True, exist_ok=True)
    (STAGE / path).write_text(text, "utf-8")


def stage_target(target):
    """Bring in what a page links to, and give the suffix that the link then needs."""
    path = target.relative_to(ROOT)
    if target.is_dir():
        files = [each.relative_to(target) for each in sorted(target.rglob("*.py"))]
        items = [f"- [{file}]({file}{stage_target(target / file)})\n" for file in files]
        write(path / "index.md", f"# {path}\n\n{''.join(items)}")
        return "/index.md"
    if target.suffix == ".md" or path.parts[:2] == ("docs", "images") or not target.exists():
        return ""
    front = "---\nsearch:\n  exclude: true\n---\n"
    source = target.read_text("utf-8")
    write(f"{path}.md", f"{front}# {path}\n\n`````{target.suffix[1:]}\n{source}`````\n")
    return ".md"


def stage_page(page, paths):
    text = re.sub(r"(?m)^( *```.*) no-run$", r"\1", page.read_text("utf-8"))
    text = LINK.sub(lambda link: link[0].rstrip("/") + stage_target((page.parent / link[0]).resolve()), text)
    write(page.relative_to(ROOT), link_names(text, paths))


def navigation(modules):
    """Each part's pages in the order of the README's last links to them, and then any others."""
    readme = (ROOT / "README.md").read_text("utf-8")
    parts = {}
    for part in PARTS:
        pages = sorted(str(page.relative_to(ROOT)) for page in (ROOT / "docs" / part).glob("*.md"))
        parts[part] = sorted(pages, key=lambda page: (page not in readme, readme.rfind(page)))
    parts["background"] += ["CONTRIBUTING.md", "CHANGELOG.md"]
    sections = [{part.capitalize(): pages} for part, pages in parts.items()]
    api = [{name.removeprefix("greenroom."): f"api/{name}.md"} for name in modules]
    return [{"Home": "README.md"}, *sections, {"API": api}]


def main():
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "docs/images", STAGE / "docs/images")
    names = public_names()
    paths = {name: f"{module}.{name}" for module in reversed(names) for name in names[module]}
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        stage_page(page, paths)
    for module, members in names.items():
        targets = [f"{module}.{name}" for name in members]
        targets += [f"greenroom.{each}" for each in RETURNED if f"greenroom.{each}".startswith(f"{module}.")]
        write(f"api/{module}.md", f"# {module}\n\n" + "".join(f"::: {each}\n" for each in targets))

    config = BUILD / "mkdocs.yml"
    settings = (Path(__file__).parent / "site.yml").read_text("utf-8")
    config.write_text(f"{settings}nav: {json.dumps(navigation(names))}\n", "utf-8")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict", "--config-file", config]
    # mkdocstrings lays long signatures out with ruff, which it looks for on PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if status := subprocess.call(command, cwd=BUILD, env=os.environ | {"PATH": path}):
        sys.exit(status)

    for module, members in names.items():
        html = (BUILD / f"site/api/{module}.html").read_text("utf-8")
        if missing := [name for name in members if f'id="{module}.{name}"' not in html]:
            sys.exit(f"The reference of {module} lacks {', '.join(missing)}")
    print("To read and search the manual: python3 -m http.server --bind 127.0.0.1 --directory build/site")


if __name__ == "__main__":
    main()
