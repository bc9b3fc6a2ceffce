"""A short console and a full log file."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path

from detectron2.utils import comm
from detectron2.utils.logger import setup_logger

_OURS = "acfpn_d2"
_LOGGERS = (_OURS, "detectron2", "fvcore", "iopath", "py.warnings")
_SCORING_PROGRESS = "detectron2.evaluation.evaluator"

# iopath 0.1.9 logs a traceback about its absent telemetry the first time that it opens a file.
logging.getLogger("iopath.common.file_io").addFilter(
    lambda record: record.funcName != "__log_tmetry_keys"
)


class _ConsoleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lead = "Warning: " if record.levelno == logging.WARNING else ""
        return lead + record.getMessage().rstrip()


class _QuietOnFailure(logging.StreamHandler):
    """A full disk or a closed terminal is told once, by whatever it stops, not for each line."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)


class _LogFile(_QuietOnFailure, logging.FileHandler):
    pass


def _for_console(record: logging.LogRecord) -> bool:
    if record.name == _SCORING_PROGRESS:
        return "eta" in record.getMessage().lower()
    return record.name.startswith(_OURS) and record.levelno >= logging.INFO


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG if logger.name == _OURS else logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
        with suppress(OSError):
            handler.close()


@contextmanager
def console_log() -> Iterator[None]:
    """Print this package's messages and detectron2's progress in scoring."""
    handler = _QuietOnFailure(sys.stdout)
    handler.setFormatter(_ConsoleFormatter())
    handler.addFilter(_for_console)
    with _attached(handler):
        yield


@contextmanager
def held_log() -> Iterator[list[logging.LogRecord]]:
    """Keep the messages from before a run's folder is known."""
    handler = BufferingHandler(sys.maxsize)
    records: list[logging.LogRecord] = []
    with _attached(handler):
        yield records
        records += handler.buffer


@contextmanager
def file_log(folder: Path, rank: int, held: Iterable[logging.LogRecord] = ()) -> Iterator[None]:
    """Append every message, and Python's warnings, to ``log.txt``."""
    name = f"log.txt.rank{rank}" if rank else "log.txt"
    handler = _LogFile(folder / name, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
    for record in held:
        handler.handle(record)
    logging.captureWarnings(True)
    try:
        with _attached(handler):
            yield
    finally:
        logging.captureWarnings(False)


def log_to_console_by_default() -> None:
    """As DefaultTrainer does, for a program that has set up no logging."""
    for name in (_OURS, "detectron2"):
        if not logging.getLogger(name).isEnabledFor(logging.INFO):
            setup_logger(name=name, distributed_rank=comm.get_rank()).setLevel(logging.INFO)
