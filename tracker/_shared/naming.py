"""Names for the runs that the user has given no folder."""

import os
import time


def new_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(3).hex()}"
