"""The `dscompat` logger. It logs on rank 0 only, and redacts secrets and terminal escape codes."""

from __future__ import annotations

import logging
import os
from collections.abc import MutableMapping
from typing import Any

from dscompat._support.safe_text import sanitize_text


class _FallbackHandler(logging.Handler):
    """Writes to stderr if the program has configured no handler. `logging.lastResort` alone would drop INFO."""

    def emit(self, record: logging.LogRecord) -> None:
        if _base_logger.handlers == [self] and not logging.getLogger().handlers and logging.lastResort:
            logging.lastResort.handle(record)


class RankZeroLogger(logging.LoggerAdapter):  # type: ignore[type-arg]  # not subscriptable in Python 3.10
    """Logs complete messages, without %-style arguments, if the RANK environment variable is 0 or unset."""

    def __init__(self, base_logger: logging.Logger) -> None:
        super().__init__(base_logger, {})
        self._logged_warnings: set[str] = set()

    def isEnabledFor(self, level: int) -> bool:
        return os.environ.get("RANK", "0") == "0" and super().isEnabledFor(level)

    def process(self, msg: object, kwargs: MutableMapping[str, Any]) -> tuple[str, MutableMapping[str, Any]]:
        return f"dscompat: {sanitize_text(str(msg))}", kwargs

    def warning_once(self, message: str) -> None:
        """Log `message` as a warning, unless this method has already logged it in this process."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            self.warning(message)

    def reset_warnings(self) -> None:
        """Clear the messages that `warning_once` has recorded."""
        self._logged_warnings.clear()


_base_logger = logging.getLogger("dscompat")
if _base_logger.level == logging.NOTSET:
    _base_logger.setLevel(logging.INFO)
_base_logger.addHandler(_FallbackHandler())
logger = RankZeroLogger(_base_logger)
