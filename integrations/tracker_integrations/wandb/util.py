"""``wandb.util``."""

import secrets
import string
from typing import Any

from tracker_integrations._adapters.unsupported import absent_attribute


def generate_id(length: int = 8) -> str:
    # This leaves `random` alone, whose state belongs to the training.
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


def __getattr__(name: str) -> Any:
    return absent_attribute("wandb.util", name)
