"""`python -m tests.runtimes.ascend.stand_in COMMAND...` runs a command on a freshly built stand-in."""

import os
import subprocess
import sys
import tempfile

from tests.runtimes.ascend.stand_in.building import build

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | build(folder)).returncode)
