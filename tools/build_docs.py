"""Builds the manual into build/site. Any warning fails it, and so does a page that loads something from elsewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import typer

from mindformers_ckpt.cli.main import app

REPO = Path(__file__).parents[1]
INPUTS = REPO / "build/reference"
SITE = REPO / "build/site"
# The theme fetches Mermaid for any page that has such a diagram.
REMOTE = re.compile(r'<(?:script|img|iframe|link)\b[^>]*\b(?:src|href)="(?:https?:)?//[^"]*|class="[^"]*\bmermaid\b')


def gather_source() -> None:
    """Lay the source out as it is installed. It is parsed and never imported, so no framework is needed."""
    shutil.rmtree(INPUTS, ignore_errors=True)
    shutil.copytree(REPO / "mindformers_ckpt", INPUTS / "mindformers_ckpt")
    shutil.copytree(REPO / "callbacks", INPUTS / "mindformers_ckpt/callbacks")


def write_command_help() -> None:
    top = typer.main.get_command(app)
    top_context = top.make_context("mfckpt", [], terminal_width=88)
    sections = [f"```text\n{top_context.get_help()}\n```\n"]
    for name, command in top.commands.items():
        context = command.make_context(name, [], parent=top_context, resilient_parsing=True)
        sections.append(f"## {name}\n\n```text\n{context.get_help()}\n```\n")
    (INPUTS / "mfckpt.md").write_text("\n".join(sections))


def build() -> list[str]:
    """Run the generator, and return what is wrong with the result."""
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    result = subprocess.run(command, cwd=REPO, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(result.stdout, end="")
    if result.returncode:
        return ["The build has failed."]
    if re.search(r"^(griffe|mkdocstrings\w*):", result.stdout, re.MULTILINE):  # which --strict lets pass
        return ["A docstring is malformed."]
    pages = sorted(SITE.rglob("*.html"))
    return [f"{page} loads from another host: {found}" for page in pages for found in REMOTE.findall(page.read_text())]


if __name__ == "__main__":
    gather_source()
    write_command_help()
    sys.exit("\n".join(build()) or None)
