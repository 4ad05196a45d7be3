"""Installs the S3 servers that the tests start: `install_servers.py FOLDER`. They come from conda-forge."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve

# MinIO honours conditional puts, and `rclone serve s3` ignores them.
PACKAGES = ["minio-server", "rclone"]


async def main(folder: str) -> None:
    records = await solve(["conda-forge"], PACKAGES, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
