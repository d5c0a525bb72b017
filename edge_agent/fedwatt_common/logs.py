"""Sends log messages to standard error, as lines for people or as JSON for a log collector."""

import json
import logging
from datetime import datetime, timezone

import click

_PACKAGES = ("fedwatt", "fedwatt_agent", "fedwatt_coordinator", "fedwatt_wire")


def event(name: str, **fields: object) -> dict[str, object]:
    """Return the `extra` argument of a log call, which adds an event's name and fields to the JSON format."""
    return {"fields": {"event": name, **fields}}


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": record.getMessage()}
        return json.dumps(line | getattr(record, "fields", {}))


def to_stderr(form: str = "text") -> None:
    """Log fedwatt's messages from the level INFO up, as "text" or "json". This replaces their earlier handlers."""
    handler = logging.StreamHandler()
    as_text = logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if form == "json" else as_text)
    for package in _PACKAGES:
        logging.getLogger(package).handlers = [handler]
        logging.getLogger(package).setLevel(logging.INFO)


def format_in_use() -> str:
    """Return the `form` that `to_stderr` was last given, so that a child process can log alike."""
    handlers = logging.getLogger(_PACKAGES[0]).handlers
    return "json" if any(isinstance(handler.formatter, _JsonFormatter) for handler in handlers) else "text"


# A command with this option logs to standard error. Parsing the option sets that up, so the command gets no argument.
format_option = click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    envvar="FEDWATT_LOG_FORMAT",
    show_default=True,
    show_envvar=True,
    expose_value=False,
    callback=lambda _context, _option, form: to_stderr(form),
)
