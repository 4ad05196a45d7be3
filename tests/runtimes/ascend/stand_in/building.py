"""Compiles the stand-in, and gives the environment in which MindSpore and torch_npu take it for CANN."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.support.paths import REPO

HERE = Path(__file__).parent
TORCH_NPU_ENVIRONMENT = Path(sys.prefix) / "npu"

# The libraries of CANN that the frameworks link to or open. Here they are all the same file.
_LIBRARIES = [
    "acl_op_compiler",
    "acl_tdt_channel",
    "ascend_hal",
    "c_sec",
    "ge_runner",
    "graph",
    "hccl",
    "hcomm",
    "msprofiler",
    "nnopbase",
    "opapi",
    "platform",
    "runtime",
]
_LOOKED_UP = re.compile(rb"\0((?:acl|rt[A-Z]|Hccl|Hcom|Msprof)\w+)(?=\0)")
# These would claim to have done work, so they stay missing unless the stand-in defines them.
_WORKING = re.compile(
    r"aclnn|aclshmem|aclRfft|aclStft|aclrt(Host|Ipc|Value)|Hccl(Allto|\w+V$|CreateSub|CommInitCluster|\w+Scalable)"
)
_OPERATOR_HOUSEKEEPING = {
    "aclnnInit",
    "aclnnFinalize",
    "aclCreateFloatArray",
    "aclDestroyFloatArray",
    "aclDestroyScalar",
    "InitHugeMemThreadLocal",
    "UnInitHugeMemThreadLocal",
    "ReleaseHugeMem",
}


def build(folder):
    """Builds the stand-in under `folder`, and returns the environment variables that select it."""
    toolkit = Path(folder) / "latest"  # MindSpore finds CANN by this name
    libraries = toolkit / "lib64"
    for name in ("lib64/driver", "opp", "runtime", "compiler", "python/hccl", "mail"):
        (toolkit / name).mkdir(parents=True)
    # What the frameworks want from CANN and the stand-in does not define only reports success.
    wanted = sorted(_wanted_by_mindspore() | _wanted_by_torch_npu() | _OPERATOR_HOUSEKEEPING)
    idle = toolkit / "idle.c"
    idle.write_text("".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in wanted))
    library = libraries / "libascendcl.so"
    sources = [*sorted(HERE.glob("*.cc")), "-x", "c", idle]
    subprocess.run(["g++", "-O1", "-fwrapv", "-shared", "-fPIC", "-o", library, *sources], check=True)
    for name in _LIBRARIES:
        (libraries / f"lib{name}.so").symlink_to(library)
    (libraries / "driver" / "libascend_hal.so").symlink_to(library)
    (toolkit / "python/hccl/sys_version.py").write_text('__sys_version__ = "8.5"\n')  # MindSpore looks for this
    return {
        "PYTHONPATH": f"{REPO}:{toolkit / 'python'}",
        "ASCEND_HOME_PATH": str(toolkit),
        "ASCEND_OPP_PATH": str(toolkit / "opp"),
        "LD_LIBRARY_PATH": str(libraries),
        "MS_ALLOC_CONF": "enable_vmm:False",
        "MS_DEV_RUNTIME_CONF": "aclnn_cache_queue_length:0",
        "STAND_IN_CARD": "1",
        "STAND_IN_MAIL": str(toolkit / "mail"),
    }


def _wanted_by_mindspore():
    own = Path(find_spec("mindspore").origin).parent / "lib"
    plugin = own / "plugin"
    main = plugin / "libmindspore_ascend.so.2"
    search_path = ":".join(map(str, [own, plugin, plugin / "ascend", plugin / "cpu"]))
    linking = subprocess.run(["ldd", "-r", main], env={"LD_LIBRARY_PATH": search_path}, capture_output=True, text=True)
    undefined = re.findall(r"undefined symbol: (\w+)", linking.stdout + linking.stderr)
    linked = {name for name in undefined if not re.search(r"^_?Py|9mindspore|^_ZN?K?St", name)}
    others = [plugin / "ascend" / name for name in ("libmindspore_ascend_res_manager.so", "libd_collective.so")]
    return linked | _looked_up_in([main, *others])


def _wanted_by_torch_npu():
    """Nothing if it is not installed. Its environment is asked, because the package cannot be imported without CANN."""
    python = TORCH_NPU_ENVIRONMENT / "bin" / "python"
    if not python.exists():
        return set()
    program = "from importlib.util import find_spec; print(find_spec('torch_npu').origin)"
    package = Path(subprocess.check_output([python, "-c", program], text=True).strip()).parent
    return _looked_up_in([package / "lib/libtorch_npu.so", package / "lib/libtensorpipe.so", *package.glob("_C.*.so")])


def _looked_up_in(files):
    names = {name.decode() for file in files for name in _LOOKED_UP.findall(file.read_bytes())}
    return {name for name in names if not _WORKING.match(name)}
