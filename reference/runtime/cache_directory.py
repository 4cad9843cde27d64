"""The cache directory for downloaded corpora and exported decoders."""

import os
from pathlib import Path

import platformdirs

from reference.runtime.paths import expand_user_path


def get_cache_directory() -> Path:
    """Return `$TWINFORMER_CACHE` if it is set, and otherwise the platform's user cache directory."""
    return expand_user_path(os.environ.get("TWINFORMER_CACHE") or platformdirs.user_cache_path("twinformer"))
