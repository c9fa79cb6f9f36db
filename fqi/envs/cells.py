"""What the text of a table's cells means. `cells` is always an Arrow array of strings."""

import math
import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fqi.mdp.samples import Numbers

Mask = NDArray[np.bool_]

_FLAGS = {
    **dict.fromkeys(["1", "1.0", "1,0", "true", "t", "yes", "y", "x"], 1.0),
    **dict.fromkeys(["wahr", "vrai", "verdadero"], 1.0),
    **dict.fromkeys(["0", "0.0", "0,0", "false", "f", "no", "n", ""], 0.0),
    **dict.fromkeys(["falsch", "faux", "falso"], 0.0),
}
_INTEGER = r"0|-?[1-9]\d*"
_WHOLE = r"[+-]?(0|[1-9]\d*)(\.\d*|,00?)?([eE]\+?\d\d?)?"  # also 12.0, 12,0 and 1.2e+01
_PLAIN = r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"
# 1,234.5 or 1.234,5 or 1 234: digits in groups of three, where the mark's meaning is plain.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


def matching(cells: Any, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(cells, f"^({pattern})$"))


def tidied(cells: Any) -> Any:
    """Without blanks around them, or quotation marks that a blank hid from the parser."""
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(cells, '"')).as_py():
        cells = pc.replace_substring_regex(cells, '^"([^"]*)"$', r"\1")
    return cells


def names_in(cells: Any) -> Any:
    """The `tidied` cells, with accents and spaces in one form."""
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        composed = (unicodedata.normalize("NFC", cell) for cell in cells.to_pylist())
        cells = pa.array([cell.replace("\xa0", " ").strip("\u200b\ufeff") for cell in composed])
    return tidied(cells)


def integers_in(names: Any) -> Numbers:
    """The integer that each name spells, or nan. 007 is a name, and beside a name, so is 1.0."""
    values = _floats(names, matching(names, _INTEGER))
    others = np.isnan(values) & np.asarray(pc.not_equal(names, ""))
    spelled = pc.replace_substring(names.filter(others), "−", "-")
    if others.any() and matching(spelled, _WHOLE).all():
        whole = numbers_in(spelled)
        if (whole == np.floor(whole)).all():
            values[others] = whole
    return values


def flags_in(names: Any) -> Numbers:
    """1 for true, 0 for false or nothing, and nan for anything else."""
    values = np.array([_FLAGS.get(name.lower(), _number(name)) for name in names.to_pylist()])
    return np.where(np.isin(values, (0, 1)), values, np.nan)


def numbers_in(cells: Any) -> Numbers:
    """Cells such as 0.25, 0,25, 25% and 1/4 as numbers. Anything else becomes nan."""
    try:
        return np.asarray(pc.cast(cells, pa.float64()))
    except pa.ArrowInvalid:
        cells = tidied(cells)
    plain = matching(cells, _PLAIN)
    values = _floats(pc.replace_substring(cells, ",", "."), plain)
    if not plain.all():
        others = cells.filter(~plain)
        distinct = pc.unique(others)
        numbers = np.array([_number(text) for text in distinct.to_pylist()])
        values[~plain] = numbers[np.asarray(pc.index_in(others, distinct))]
    return values


def padded_decimals(cells: Any) -> NDArray[np.int32]:
    """How many decimals a number has that ends in 0: 3 for 0.500 and for 50.0%. Otherwise 0."""
    cells = pc.utf8_rtrim(cells, ' "')
    is_percent = np.asarray(pc.ends_with(cells, "%"))
    is_padded = np.asarray(pc.ends_with(pc.utf8_rtrim(cells, " %"), "0"))
    digits = pc.replace_substring_regex(cells.filter(is_padded), r"^.*[.,](\d*)[ %]*$|^.*$", r"\1")
    decimals = np.zeros(len(cells), dtype=np.int32)
    decimals[is_padded] = np.asarray(pc.utf8_length(digits)) + 2 * is_percent[is_padded]
    return decimals


def ambiguous(cells: Any, separator: str) -> Mask:
    """Which numbers, such as 1,250, have a mark that may group thousands.

    It is a decimal mark if the other numbers use it so. Where none has a mark, semicolons between
    the cells go with commas, and all else with points.
    """
    doubtful = matching(cells, r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,eE]*")
    if not doubtful.any():
        return doubtful
    others = cells.filter(~doubtful)
    decimal = {mark for mark in ".," if matching(others, f"[^{mark}]*[{mark}][^.,]*").any()}
    grouping = {mark for mark in ".," if matching(others, rf".*[{mark}]\d{{3}}[{mark}].*").any()}
    decimal = decimal or {"," if separator == ";" else "."}
    if len(decimal) > 1 or decimal & grouping:
        return doubtful
    has_decimal_mark: Mask = np.asarray(pc.match_substring(cells, decimal.pop()))
    return doubtful & ~has_decimal_mark


def _floats(cells: Any, valid: Mask) -> Numbers:
    values = np.full(len(cells), np.nan)
    values[valid] = np.asarray(pc.cast(cells.filter(valid), pa.float64()))
    return values


def _number(text: str) -> float:
    numerator, slash, denominator = text.replace("−", "-").partition("/")
    try:
        if slash:
            return _decimal(numerator) / _decimal(denominator)
        return _decimal(numerator[:-1]) / 100 if text.endswith("%") else _decimal(numerator)
    except (ValueError, ZeroDivisionError):
        return math.nan


def _decimal(text: str) -> float:
    text = text.strip()
    if (match := _GROUPED.fullmatch(text)) and (match[1] not in ".," or match[2] or match[3]):
        text = text.replace(match[1], "")
    return float(text.replace(",", "."))
