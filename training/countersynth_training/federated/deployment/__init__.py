"""Federated training between machines, on Flower."""

import os

# Flower reads these as it is imported. Nothing here calls its launchers, which are what report and install.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
)
os.environ.setdefault("FLWR_LOG_LEVEL", "CRITICAL")
