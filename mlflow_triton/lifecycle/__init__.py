"""Create, update, roll back and delete: the order of writes and loads."""

from .attempts import config_digest
from .commit import Outcome, is_intact
from .verbs import create, delete, reload, rollback, set_owner, update

__all__ = ["Outcome", "config_digest", "create", "delete", "is_intact", "reload", "rollback", "set_owner", "update"]
