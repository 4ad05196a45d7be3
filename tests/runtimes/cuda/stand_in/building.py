"""Compiles the stand-in, against the headers that come with PyTorch's CUDA build."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent

# NVIDIA's wheels leave out this header, of which the others need only a few macros.
_HOST_DEFINES = """
#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
"""


def build(folder):
    """Compile into `folder`, unless it is up to date. Return the variables that put a new process on the cards."""
    library = folder / "libcuda.so.1"
    newest = max(path.stat().st_mtime for path in (*HERE.glob("*.cc"), *HERE.glob("*.h")))
    if not library.exists() or library.stat().st_mtime < newest:
        _compile(library)
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH")))),
        "STAND_IN_CUDA_SITE": str(HERE / "site"),
    }


def _compile(library):
    folder, headers = library.parent, Path(find_spec("nvidia.cu13").submodule_search_locations[0]) / "include"
    (folder / "crt").mkdir(parents=True, exist_ok=True)
    (folder / "crt" / "host_defines.h").write_text(_HOST_DEFINES)
    options = ["-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(
        ["g++", *options, "-I", folder, "-I", headers, *sorted(HERE.glob("*.cc")), "-o", library], check=True
    )
    if not (nvml := folder / "libnvidia-ml.so.1").is_symlink():
        nvml.symlink_to(library.name)
