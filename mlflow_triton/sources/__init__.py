"""Where models come from: pinning a URI to a fixed version, and getting its files."""

from .downloads import Source, fetch, logged_beside, scratch_folder, stored_locally
from .failures import public
from .folders import MAX_DEPTH, MAX_FILES, digest, walk
from .origins import origin_of
from .uris import Pinned, check_uri, look_up, own_name, pin, registry_of

__all__ = [
    "MAX_DEPTH",
    "MAX_FILES",
    "Pinned",
    "Source",
    "check_uri",
    "digest",
    "fetch",
    "logged_beside",
    "look_up",
    "origin_of",
    "own_name",
    "pin",
    "public",
    "registry_of",
    "scratch_folder",
    "stored_locally",
    "walk",
]
