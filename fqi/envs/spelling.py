"""Whether a state's name is a slip for another's.

`lwo` and `Low` are slips for `low`. `s10` is none for `s1`, `(1, 3)` for `(1, 2)`, or `roomB` for
`roomA`, since they differ in what counts them. Nor is `XXO` for `XOO` where `OOO` is a state too,
since such names are all a letter apart.
"""

import itertools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

# Words for an end, which may be a letter away from an ordinary state: `fail` from `fair`.
END_WORDS = re.compile(
    "goal|end|ended|done|exit|stop|final|finish|over|out|quit|win|won|lose|loss|lost|draw|tie|dead"
    "|died|fail|failed|sold|bust|ruin|home|hole|pit|trap|sink|lava|die|gold|fired"
)

_COUNTING = re.compile(r"-?\d+|(?<![^\W\d_])[^\W\d_](?![^\W\d_])|(?<=[a-z])[A-Z]$")
_LETTERS = string.ascii_lowercase + " _-"
_MOST_FOREIGN = 70  # letters that the names add to those
_SHORTEST, _LONGEST = 3, 40  # of names in which one wrong letter is looked for
_MOST_SEARCHED = 100  # a table with more odd states than this was not typed


def slips(suspects: Collection[str], known: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each suspect that is a near spelling of a known name, with that name."""
    if not len(suspects):
        return
    by_key = {_key(name): name for name in known}
    foreign = Counter(re.findall(r"[^\0-\x7f]", "".join(itertools.islice(by_key, _MOST_SEARCHED))))
    letters = _LETTERS + "".join(letter for letter, _ in foreign.most_common(_MOST_FOREIGN))
    for searched, name in enumerate(suspects):
        if (key := _key(name)) in by_key:
            yield name, by_key[key]
        elif searched < _MOST_SEARCHED and not END_WORDS.fullmatch(key):
            for meant in _neighbours(name, by_key, letters):
                if max(len(name), len(meant)) < _SHORTEST or _counts(name) != _counts(meant):
                    continue
                if not _in_a_series(meant, by_key, letters):
                    yield name, meant


def _in_a_series(name: str, by_key: dict[str, str], letters: str) -> bool:
    """Whether a known name is itself a letter away from another, as HH is from H and HT."""
    shorter = (other for other in _neighbours(name, by_key, letters) if len(other) <= len(name))
    return any(re.findall(r"\d+", other) == re.findall(r"\d+", name) for other in shorter)


def _key(name: str) -> str:
    """A name without case, accents, a comment's mark, decimal zeros or spaces in a tuple."""
    if not name.isascii():
        letters = unicodedata.normalize("NFKD", name)
        name = re.sub("[\u0300-\u036f\u200b\ufeff]", "", letters)
    if not name.isalnum():
        name = re.sub(r"^#\s*(?=\w)|(?<=\d)\.0+$|(?<=[,(\[]) +| +(?=[,)\]])", "", name)
    return name.casefold()


def _neighbours(name: str, by_key: dict[str, str], letters: str) -> list[str]:
    """The known names with one letter more, fewer or other, or with two swapped."""
    key = _key(name)
    if len(key) > _LONGEST:
        return []
    edits = set()
    for i in range(len(key) + 1):
        head, tail = key[:i], key[i:]
        edits |= {head + tail[1:], head + tail[1:2] + tail[:1] + tail[2:]}
        edits |= {head + letter + rest for letter in letters for rest in (tail, tail[1:])}
    return [by_key[edit] for edit in sorted((edits - {key}) & by_key.keys())]


def _counts(name: str) -> list[str]:
    return [part.casefold() for part in _COUNTING.findall(name)]
