"""Users' text, made to stay text in Markdown, spreadsheets, figures, tags and paths."""

import hashlib
import html
import re

_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])")
_FORMULA_STARTS = ("=", "+", "-", "@")
_LONGEST_FOLDER_NAME = 120


def for_markdown(text: str) -> str:
    """For a table cell or a line of prose. Entities work in every dialect; backslashes do not."""
    plain = html.escape(_one_line(text), quote=False)
    return _MARKDOWN_SIGNS.sub(lambda sign: f"&#{ord(sign[0])};", plain)


def for_csv(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell. Leave quoting to `csv`."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def for_figure(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return _one_line(text).replace("$", r"\$")


def for_tag(text: str) -> str:
    """For the part of a TensorBoard tag after its section. Only the first slash groups charts."""
    return _one_line(text)


def for_folder(text: str) -> str:
    """One short path component, valid on every system. Different texts give different names."""
    name = re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", text).strip(".")[:_LONGEST_FOLDER_NAME]
    if name and name == text:
        return name
    return f"{name}~{hashlib.blake2b(text.encode(errors='replace'), digest_size=4).hexdigest()}"


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)
