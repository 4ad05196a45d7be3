"""From a URL to its bucket and key. A client is imported only when its kind of URL is first used."""

import importlib
import json
import os
import re
from collections.abc import Mapping
from functools import lru_cache

from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.store.interface import Store

StorageOptions = Mapping[str, object]

# By scheme: the module, its class, and the extra that installs its client.
_KINDS = {
    "s3": ("s3", "S3Bucket", "s3"),
    "obs": ("s3", "S3Bucket", "s3"),
    "gs": ("gcs_azure", "ObstoreBucket", "gcs"),
    "az": ("gcs_azure", "ObstoreBucket", "azure"),
}
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):/")  # a Path has already turned "://" into ":/"
_URL = re.compile(r"[a-z0-9]+://([\w.-]+)(/[^?\0]*)?")
_VARIABLES = ("AWS_", "OBS_", "GOOGLE_", "AZURE_")


def scheme_of(text: str) -> str | None:
    return found[1] if (found := _SCHEME.match(text)) else None


def open_url(url: str, options: StorageOptions) -> tuple[Store, str]:
    """No error quotes the URL, since a mistaken one may hold a secret."""
    if (scheme := scheme_of(url)) not in _KINDS:
        raise InvalidArgumentError(
            f"{scheme}:// is no kind of URL that can be used; there are {'://, '.join(_KINDS)}://"
        )
    found = _URL.fullmatch(url)
    parts = [part for part in (found[2] or "").split("/") if part] if found else []
    if not found or {".", ".."} & set(parts):
        raise InvalidArgumentError(
            f"a URL must be text of the form {scheme}://bucket/folder, and not a Path, with no '..' and no query. Keys "
            "belong in the environment or in storage_options."
        )
    own = options.get(scheme, {}) if options.keys() <= _KINDS.keys() else options
    environment = tuple(sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)))
    try:
        return _bucket(scheme, found[1], json.dumps(own, sort_keys=True), environment), "/".join(parts)
    except TypeError:
        raise InvalidArgumentError("storage_options may hold only text, numbers, flags and mappings of them") from None


@lru_cache(maxsize=16)
def _bucket(scheme: str, name: str, options: str, environment: object) -> Store:
    """Kept for its connections, for as long as all that configures it stays the same."""
    module, kind, extra = _KINDS[scheme]
    try:
        store: Store = getattr(importlib.import_module(f"{__package__}.{module}"), kind)(
            scheme, name, dict(json.loads(options))
        )
    except ImportError as error:
        raise InvalidArgumentError(f"{scheme}:// needs {error.name}; install mindformers_ckpt[{extra}]") from None
    return store
