"""Runs a page's `python` and `sh` blocks in order, in the current folder.

A Python block whose first line is a comment with a file's name is saved under that name instead. A block is passed over
if it follows one of these comments:

    <!-- run beside: TRAINER -->  test_docs.py runs it alone, in that trainer's environment
    <!-- run by: FILE -->         that file reads it from the page, and runs it
    <!-- not run: REASON -->      only its syntax is checked
"""

import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^(?:<!-- ((?:not run|run beside|run by): [^\n]+) -->\n)?```(python|sh)\n(.*?)^```$", re.M | re.S)
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def small_job():
    """The names that reference pages take for granted. A recipe has to define all that it uses."""
    from tests.support.training import build, train_step  # MindSpore, which not every reader of BLOCK has

    stages, optimizer = build([1, 1])
    return {"stages": stages, "optimizer": optimizer, "train_step": lambda: train_step(stages, optimizer)}


def marked_blocks(page, marker):
    """Return what follows the marker in its comment, and the code, for each block that has it."""
    blocks = BLOCK.findall(page.read_text())
    return [(comment.removeprefix(f"{marker}: "), code) for comment, _, code in blocks if comment.startswith(marker)]


def run(page):
    text = page.read_text()
    stands_alone = "recipes" in page.parts or page.stem == "quickstart" or "\nimport torch" in text
    namespace = {"__name__": "__main__"} if stands_alone else small_job()
    sys.path.insert(0, "")
    for block in BLOCK.finditer(text):
        excuse, language, code = block.groups()
        if language == "sh":
            subprocess.run(["bash", "-n" if excuse else "-e", "-c", code], check=True)
            continue
        compiled = compile("\n" * text.count("\n", 0, block.start(3)) + code, str(page), "exec")
        if name := FILE_NAME.match(code):
            Path(name[1]).write_text(code)
        elif not excuse:
            exec(compiled, namespace)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
