"""Draws a QR code in a terminal."""

import sys

import click

# From the part of the 256-colour palette that themes leave alone, so the code is dark on light in every terminal.
BLACK, WHITE = 16, 231
# A character is two modules, one above the other. Its ink is the light ones.
_BLOCKS = {(False, False): "█", (False, True): "▀", (True, False): "▄", (True, True): " "}


def qr_code(text: str) -> str:
    """Return the lines of a QR code for `click.echo`, with its own colours and its quiet zone."""
    import segno

    rows = [[bool(is_dark) for is_dark in row] for row in segno.make_qr(text, error="m").matrix_iter()]
    if not _can_print("".join(_BLOCKS.values())):  # twice the size, in coloured spaces
        return "\n".join("".join(click.style("  ", bg=BLACK if dark else WHITE) for dark in row) for row in rows)
    rows.append(rows[-1])  # a QR code has an odd number of rows
    pairs = (zip(upper, lower, strict=True) for upper, lower in zip(rows[::2], rows[1::2], strict=True))
    return "\n".join(click.style("".join(_BLOCKS[each] for each in pair), fg=WHITE, bg=BLACK) for pair in pairs)


def _can_print(characters: str) -> bool:
    try:
        characters.encode(sys.stdout.encoding or "utf-8")
    except UnicodeEncodeError:
        return False
    return True
