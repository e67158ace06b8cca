"""One log format for all processes."""

import logging


def set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("tokenloom_launcher", "tokenloom_router", "tokenloom_shard"):
        logging.getLogger(package).setLevel(logging.INFO)
