"""Users' text, sorted, and made to stay text in Markdown, LaTeX, spreadsheets, tags and paths."""

import hashlib
import html
import re

_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])")
_FORMULA_STARTS = ("=", "+", "-", "@")
_LONGEST_FOLDER_NAME = 120  # bytes
_WINDOWS_DEVICES = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma "
    "sigma tau upsilon phi chi psi omega"
)
_LATEX = (
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[*"}  # the end of the row above would take these
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"`": r"\textasciigrave{}", "'": r"\textquotesingle{}", '"': r'\texttt{"}'}
    | {"±": r"$\pm$", "−": "$-$", "‖": r"$\|$"}
    | {chr(ord("α") + n): rf"$\{name}$" for n, name in enumerate(_GREEK.split()) if name != "o"}
)


def for_markdown(text: str) -> str:
    """For a table cell or a line of prose. Entities work in every dialect; backslashes do not."""
    plain = html.escape(one_line(text), quote=False)
    return _MARKDOWN_SIGNS.sub(lambda sign: f"&#{ord(sign[0])};", plain)


def for_latex(text: str) -> str:
    """For a table cell. Other scripts than Latin stay as they are, for XeLaTeX or LuaLaTeX."""
    plain = one_line(text).translate(str.maketrans(_LATEX))
    return re.sub(r"([-,])(?=\1)", r"\1{}", plain)  # two of them would be joined into one sign


def for_csv(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell. Leave quoting to `csv`."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def for_folder(text: str) -> str:
    """One short path component, valid on every system. Different texts give different names."""
    name = _WINDOWS_DEVICES.sub(r"\1_", re.sub(r"[^\w=,.+-]+", "_", text).strip("."))
    name = name.encode()[:_LONGEST_FOLDER_NAME].decode(errors="ignore")
    if name and name == text:
        return name
    return f"{name}~{hashlib.blake2b(text.encode(errors='replace'), digest_size=4).hexdigest()}"


def one_line(text: str) -> str:
    """For a tag or a terminal, whose cursor a control character could move."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff]", " ", text)


def natural_order(label: str) -> list[str | float]:
    """A key for sorting that puts 2.5 before 10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", label.casefold())
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]
