"""Lets torchrun start the command: `torchrun ... -m countersynth_training`."""

from countersynth_training.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
