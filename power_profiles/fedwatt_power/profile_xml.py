"""The numbers in a `power_profile.xml`, by key."""

import contextlib
import math
from pathlib import Path

from fedwatt_power.errors import PowerError

MAX_PROFILE_BYTES = 2**20

Values = dict[str, list[float]]


def _number(text: str) -> float:
    """NaN for what is not a number, so that it cannot shift the rest of an array or pass for a current."""
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return math.nan


def read_values(path: Path) -> Values:
    """As on Android, the last of duplicate keys wins and empty elements are skipped."""
    from lxml import etree  # 5 MB that an agent without a profile need not hold

    try:
        with path.open("rb") as file:
            content = file.read(MAX_PROFILE_BYTES + 1)
    except OSError as error:
        raise PowerError(f"{path}: {error.strerror}; give the path of a power_profile.xml") from None
    if len(content) > MAX_PROFILE_BYTES:
        raise PowerError(f"{path}: over {MAX_PROFILE_BYTES} bytes; give a power_profile.xml")
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
    try:
        root = etree.fromstring(content.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise PowerError(f"{path}: not text XML ({error.msg}); give a power_profile.xml in text form") from None
    if root.getroottree().docinfo.internalDTD is not None:
        raise PowerError(f"{path}: it has a DOCTYPE, which could define entities; remove that")
    if root.tag != "device":
        raise PowerError(f"{path}: its root element is not <device>; give a power_profile.xml")
    values: Values = {}
    for element in root.iter("item", "array"):
        texts = [element.text] if element.tag == "item" else [value.text for value in element.iter("value")]
        if numbers := [_number(text) for text in texts if text and text.strip()]:
            values[element.get("name", "").strip().lower()] = numbers
    return values
