"""Runs a page's `python` and `sh` blocks in order, in the current folder."""

import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run(page):
    from tests.support.training import build, train_step  # MindSpore, which not every reader of BLOCK has

    stages, optimizer = build([1, 1])
    namespace = {"stages": stages, "optimizer": optimizer, "train_step": lambda: train_step(stages, optimizer)}
    text = page.read_text()
    for block in BLOCK.finditer(text):
        excuse, language, code = block.groups()
        if language == "python":
            compiled = compile("\n" * text.count("\n", 0, block.start(3)) + code, str(page), "exec")
            if not excuse:
                exec(compiled, namespace)
        else:
            subprocess.run(["bash", "-n" if excuse else "-e", "-c", code], check=True)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
