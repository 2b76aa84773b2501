"""Create, update, roll back and delete: the order of writes and loads."""

from .commit import Outcome, is_intact
from .releases import config_digest
from .verbs import create, delete, delete_if_present, deploy, lift_hold, name_for, reload, rollback, set_owner, update

__all__ = [
    "Outcome",
    "config_digest",
    "create",
    "delete",
    "delete_if_present",
    "deploy",
    "is_intact",
    "lift_hold",
    "name_for",
    "reload",
    "rollback",
    "set_owner",
    "update",
]
