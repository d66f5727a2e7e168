"""Which columns of a table hold numbers, and what they are."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

GAPS = ("", "?", "-", "--", ".", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "\\n")
TRUTH = {"true": "1", "false": "0"}
CODES = (
    "USD EUR GBP JPY CNY RMB INR CAD AUD NZD CHF SEK NOK DKK ISK PLN CZK HUF RON BGN RUB UAH TRY "
    "ILS AED SAR EGP ZAR NGN KES BRL MXN ARS CLP COP PEN KRW HKD TWD SGD MYR THB IDR PHP VND PKR"
)
ABBREVIATIONS = "kr zł Kč Ft lei Rs Rp RM Fr TL руб грн лв 元 円 원 euro euros dollar dollars"
SIGNS = "$¢£¤¥֏؋৳฿៛﷼＄￠￡￥￦\u20a0-\u20c0"  # with Unicode's block of currency symbols
CURRENCY = rf"(?:[A-Z]{{0,2}}[{SIGNS}]|(?i:{'|'.join(f'{CODES} {ABBREVIATIONS}'.split())})\.?)"
SPACE = "[\\s\u00a0\u202f]*"
DIGITS = "-?\\d[\\d.,' \u00a0\u202f’]*([eE][-+]?\\d+)?"
# A number in a spelling that was not asked for: 1,5 or 1 234 or $5 or 12 USD or 12% or (3) or 4-.
DRESSED = rf"[-+(']*{CURRENCY}?{SPACE}{DIGITS}{SPACE}(?:{CURRENCY}|%)?[-)]?"
OTHER_MARK = {".": ",", ",": "."}
SPACERS = " \u00a0\u202f'’"  # these stand between thousands, and never before decimals
SAMPLE_CELLS = 200_000  # from which the decimal mark is told
MOST_CODES = 32  # more different numbers than this before one unit are amounts, as in 12.5 kg
STRAY_SHARE = 0.1  # fewer words than this among numbers are slips, and more are categories


@dataclass(frozen=True)
class NumberFormat:
    """With no `decimal`, only whole numbers are read, since 1.200 may be 1200."""

    decimal: str = "."
    groups: str = ""  # the marks that may stand between thousands

    @classmethod
    def of(
        cls, cells: pd.DataFrame, decimal: str | None, thousands: str | None, separator: str | None
    ) -> Self:
        """What is not given is told from a delimited file's numbers, as 2,5 tells of commas."""
        if decimal not in (None, ".", ","):
            raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}")
        if thousands is not None and thousands not in {*".,' "} - {decimal}:
            raise ValueError(
                "`thousands` must be a comma, a point, an apostrophe or a space, "
                "and differ from `decimal`"
            )
        decimal = decimal or OTHER_MARK.get(thousands or "")
        if decimal is None and separator is not None:
            sample = cells.iloc[:: 1 + cells.size // SAMPLE_CELLS].to_numpy().ravel()
            words = pd.Series(pd.unique(sample), dtype=str)
            point, comma = (cls(mark, OTHER_MARK[mark] + SPACERS).respelled(words) for mark in ".,")
            if (only_points := (comma[point != ""] == "").any()) != (
                point[comma != ""] == ""
            ).any():
                decimal = "." if only_points else ","
        if decimal is None:
            return cls("" if separator == ";" else ".", SPACERS)
        return cls(decimal, OTHER_MARK[decimal] + SPACERS)

    def parse(self, cells: pd.Series) -> pd.Series:
        """NaN wherever a cell is not a number in this format."""
        return self.respelled(cells).replace("", "nan").astype("float64")

    def respelled(self, cells: pd.Series) -> pd.Series:
        """Numbers as Python writes them, and "" wherever a cell is not one in this format."""
        if self.decimal == "." and cells.str.fullmatch(r"(-?[0-9]+(\.[0-9]+)?)?").all():
            return cells  # as most columns are
        cells = cells.str.lower().str.replace("−", "-").replace(TRUTH)
        if self.groups:
            mark, rest = f"[{self.groups}]", rf"(\{self.decimal}\d*)?" if self.decimal else ""
            grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+{rest}")
            cells = cells.mask(grouped, cells[grouped].str.replace(mark, "", regex=True))
        if self.decimal != ".":
            cells = cells.mask(cells.str.contains(".", regex=False), "")
            cells = cells.str.replace(",", ".") if self.decimal else cells
        valid = cells.str.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)")
        return cells.where(valid, "")

    def require(
        self, cells: pd.Series, key: str, least: float, most: float, expected: str
    ) -> np.ndarray:
        """A column that must hold a number within limits in every row. `key` has asked for it."""
        if pd.api.types.is_numeric_dtype(cells):
            values = cells.to_numpy(dtype="float64", na_value=np.nan)
        else:
            codes, spellings = pd.factorize(as_words(cells))
            values = self.parse(pd.Series(spellings)).to_numpy()[codes]
        if (bad := ~((values >= least) & (values <= most))).any():
            cell = as_words(cells[bad]).iloc[0]
            marked = np.isnan(values[bad][0]) and re.search(r"\d[.,]\d", cell)
            raise ValueError(
                f"row {cells.index[bad][0]} has {f'{cell!r:.40}' if cell else 'nothing'} in the "
                f"column {cells.name!r} (`{key}`), which must be {expected}"
                + ('; set `decimal="."` or `decimal=","`' if marked else "")
            )
        return values

    def convert(self, column: pd.Series) -> pd.Series:
        """The column as float64 if it holds numbers, and as it is if it holds categories."""
        codes, distinct = pd.factorize(column)  # each spelling is parsed once
        spellings = pd.Series(distinct)
        values = self.parse(spellings).to_numpy()
        words = np.isnan(values)
        words[words] = [spelling.lower() not in GAPS for spelling in distinct[words].tolist()]
        if not words.any():
            return pd.Series(values[codes], column.index, name=column.name)
        stray = words[codes]
        where = f"row {column.index[stray][0]} of the column {column.name!r}"
        cell = f"{column[stray].iloc[0]!r:.40}"
        if _are_amounts(spellings[words], len(column)):
            raise ValueError(
                f"{where} holds {cell}, which is not a plain number: set `decimal` to a point or "
                "a comma, remove any unit, or list the column in `categories`"
            )
        numbers = (~np.isnan(values))[codes].sum()
        if stray.sum() <= max(1, STRAY_SHARE * numbers) < numbers:
            raise ValueError(
                f"{where} holds {cell} among numbers: correct it, set `header=True` "
                f"if it is a name, or list the column in `categories`"
            )
        return column


def as_words(column: pd.Series) -> pd.Series:
    """Strings without outer spaces, and "" for gaps."""
    if holds_lists(column):
        raise ValueError(f"the column {column.name!r} holds lists, where it needs single values")
    return column.astype(str).where(column.notna(), "").str.strip()


def holds_lists(column: pd.Series) -> bool:
    is_mixed = column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed")
    return is_mixed and any(map(pd.api.types.is_list_like, column))


def _are_amounts(spellings: pd.Series, rows: int) -> bool:
    """Whether a column's different words are numbers, but for their unit or their separators."""
    if spellings.str.fullmatch(DRESSED).all():
        return not _dotted(spellings)
    if len(spellings) <= max(MOST_CODES, rows / 2):
        return False
    units = spellings.str.replace(f"^{DIGITS}", "", regex=True).str.strip()
    return units.nunique() == 1 and bool(re.fullmatch(r"[^\d@._-]{1,8}", units.iloc[0]))


def _dotted(spellings: pd.Series) -> bool:
    """Dates, versions and addresses, as 31.12.2024, are not numbers in any format."""
    several = spellings.str.fullmatch(r"\d+(\.\d+){2,}")
    return bool((several & ~spellings.str.fullmatch(r"\d{1,3}(\.\d{3})+")).any())
