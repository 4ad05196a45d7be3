"""Installs the servers that the tests start: `install_servers.py FOLDER`. Nothing outside that folder is changed."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rattler import VirtualPackage, install, solve

# MinIO honours conditional puts, and `rclone serve s3` ignores them. Node.js runs Azurite.
CONDA_PACKAGES = ["minio-server", "rclone", "nodejs 22.*"]
AZURITE = "azurite@3.35"
# Linux as an ordinary program, and what it takes to serve and mount NFS inside it.
DEBIAN_PACKAGES = ["user-mode-linux", "nfs-kernel-server", "nfs-common", "rpcbind", "kmod", "iproute2", "e2fsprogs"]


async def install_from_conda(folder: Path) -> None:
    records = await solve(["conda-forge"], CONDA_PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


def install_azurite(folder: Path) -> None:
    options = ["--global", f"--prefix={folder}", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["npm", "install", *options, AZURITE], check=True, env=os.environ | {"PATH": path})


def unpack_from_debian(folder: Path) -> None:
    """Unpack the packages, and whatever they need that the host lacks. This needs no root, and starts no service."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("lists", "archives"):
            Path(scratch, name, "partial").mkdir(parents=True)
        settings = {
            "Dir::State::lists": f"{scratch}/lists",
            "Dir::Cache": scratch,
            "Dir::Cache::archives": f"{scratch}/archives",
            "Debug::NoLocking": "true",
            "APT::Sandbox::User": "root",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends", "--yes"]
        subprocess.run([*apt, *download, *DEBIAN_PACKAGES], check=True)
        for package in Path(scratch, "archives").glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, folder], check=True)


if __name__ == "__main__":
    top = Path(sys.argv[1])
    asyncio.run(install_from_conda(top))
    install_azurite(top)
    if shutil.which("apt-get") and platform.machine() == "x86_64":
        unpack_from_debian(top / "nfs")
