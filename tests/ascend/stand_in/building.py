"""Compiles the stand-in, and gives the environment in which MindSpore takes it for CANN."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent

# The libraries of CANN that the plugin links to or opens. Here they are all the same file.
_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "ascend_hal", "c_sec", "ge_runner", "graph", "hccl", "msprofiler"),
    *("nnopbase", "opapi", "platform", "runtime"),
)
_PLUGIN_FILES = ("libmindspore_ascend.so.2", "ascend/libmindspore_ascend_res_manager.so", "ascend/libd_collective.so")
_LOOKED_UP = re.compile(rb"\0((?:acl(?!nn)|rt[A-Z]|Hccl|Hcom)\w+)(?=\0)")
_OPERATOR_HOUSEKEEPING = (
    *("aclnnInit", "aclnnFinalize", "aclDestroyScalar"),
    *("InitHugeMemThreadLocal", "UnInitHugeMemThreadLocal", "ReleaseHugeMem"),
)


def build(folder):
    """Builds the stand-in under `folder`, and returns the environment variables that select it."""
    toolkit = Path(folder) / "latest"  # MindSpore finds CANN by this name
    libraries = toolkit / "lib64"
    (libraries / "driver").mkdir(parents=True)
    (toolkit / "opp").mkdir()
    idle = toolkit / "idle.c"
    idle.write_text("".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in _entry_points()))
    library = libraries / "libascendcl.so"
    sources = [HERE / "runtime.cc", HERE / "operators.cc", "-x", "c", idle]
    subprocess.run(["g++", "-O2", "-shared", "-fPIC", "-o", library, *sources], check=True)
    for name in _LIBRARIES:
        (libraries / f"lib{name}.so").symlink_to(library)
    (libraries / "driver" / "libascend_hal.so").symlink_to(library)
    return {
        "ASCEND_HOME_PATH": str(toolkit),
        "ASCEND_OPP_PATH": str(toolkit / "opp"),
        "LD_LIBRARY_PATH": str(libraries),
        "MS_ALLOC_CONF": "enable_vmm:False",
        "MS_DEV_RUNTIME_CONF": "aclnn_cache_queue_length:0",
        "STAND_IN_CARD": "1",
    }


def _entry_points():
    """Everything that the plugin wants from CANN. What the stand-in does not define only reports success."""
    own = Path(find_spec("mindspore").origin).parent / "lib"
    plugin = own / "plugin"
    search_path = ":".join(map(str, [own, plugin, plugin / "ascend", plugin / "cpu"]))
    linking = subprocess.run(
        ["ldd", "-r", plugin / _PLUGIN_FILES[0]],
        env={"LD_LIBRARY_PATH": search_path},
        capture_output=True,
        text=True,
    )
    undefined = re.findall(r"undefined symbol: (\w+)", linking.stdout + linking.stderr)
    names = {name for name in undefined if not re.search(r"^_?Py|9mindspore|^_ZN?K?St", name)}
    for file in _PLUGIN_FILES:
        names.update(name.decode() for name in _LOOKED_UP.findall((plugin / file).read_bytes()))
    return sorted(names.union(_OPERATOR_HOUSEKEEPING))
