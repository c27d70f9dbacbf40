"""Tell the person at this machine how the run is going. Nothing reported here is sent anywhere."""

import logging
import time

# Flower's records reach its own console at FLWR_LOG_LEVEL. A root handler would print every one, whatever the level.
logging.getLogger("flwr").propagate = False


def report(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, flush=True)
