"""Names from users' files, shown as the text that they are."""

from typing import Any

#: For any Matplotlib text that holds such a name, in which `$` and `\` mean nothing.
VERBATIM = {"parse_math": False, "usetex": False}


def readable(name: Any) -> str:
    """With control codes, and whatever else cannot be seen, spelled out."""
    text = str(name)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spelled(char) for char in text)


def shortened(name: Any, most: int) -> str:
    """Without its middle, since names that begin alike tend to differ at the end."""
    text = str(name)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - (most + 1) // 2 :]}"


def drawable(name: Any, most: int = 28) -> str:
    """A label. What the fonts lack is spelled out, where Matplotlib would warn and draw a box."""
    text = readable(shortened(name, most))
    if not text.isascii():
        fonts = _fonts()
        text = "".join(
            char if any(font.get_char_index(ord(char)) for font in fonts) else _spelled(char)
            for char in text
        )
    # Wide letters, too, must leave room for the plot.
    tries = (shortened(text, length) for length in range(most, 3, -1))
    return next((short for short in tries if _width_in_ems(short) <= 0.65 * most), "…")


def _width_in_ems(text: str) -> float:
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    return text_to_path.get_text_width_height_descent(text, FontProperties(size=1), False)[0]


def _spelled(char: str) -> str:
    return ascii(char)[1:-1]


def _fonts() -> list[Any]:
    from matplotlib.font_manager import FontProperties, findfont, get_font

    families = FontProperties().get_family()
    return [get_font(findfont(FontProperties(family=[family]))) for family in families]
