"""Removing the markup and typography that do not change what an answer says."""

import re
import unicodedata
from functools import lru_cache

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{HYPHEN}\N{EN DASH}\N{EM DASH}", "-")
    | dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'")
    | {"“": '"', "”": '"', "。": ".", "、": ",", "\N{FRACTION SLASH}": "/", "~": " ", "或": " or ", "÷": "/"}
    | {"\N{MULTIPLICATION SIGN}": "*", "·": "*", "π": r"\pi ", "θ": r"\theta ", "∞": r"\infty ", "√": r"\sqrt"}
    | {"≤": r"\le ", "≥": r"\ge "}
)
_STYLE = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf)|boldsymbol|operatorname|mbox|emph|boxed)"
_STYLED = re.compile(_STYLE + r"\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_REWRITES = {  # in this order
    r"</?answer>|\\[()\[\]]|\\(?:displaystyle|left|right|rm|bf)(?![a-zA-Z])|\\!": "",
    r"(?<!\\)\$([^$]+)\$(?!\d)": r"\1",  # dollar signs that delimit a formula, and are not money
    r"(?<=\d)\\,(?=\d{3}(?!\d))|\{,\}": ",",  # 1\,000 and 1{,}000
    r"(?<!\\)\\[,;: ]|\\q?quad": " ",
    r"\\([%&$#_])": r"\1",
    r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\degree": "°",
    r"\\[dt]frac": r"\\frac",
    r"\\frac\s*(\d)\s*(\d)": r"\\frac{\1}{\2}",
    r"\\?sqrt\s*(?:\(([^()]*)\)|(\d+(?:\.\d+)?))": r"\\sqrt{\1\2}",
    r"(?<=\d) ?pi\b|(?<![\w\\])pi(?=/)": r"\\pi",
    r"\\(?:times|cdot)(?![a-z])": "*",
    r"\\approx|,? or (?:approximately|about)": "≈",
    r"\\([lg])eq(?:slant)?": r"\\\1e",
    r"\\mu ?": "μ",
    r"\\Omega": "Ω",
    r"\s+": " ",
    r" ?\( ?or ([^()]*)\) ?$": r" or \1",  # 4 (or 5)
    r"^ ?\[([^\[\],]+)\] ?$": r"\1",  # a list of one
    r" ?([/{=<>≈+^*]) ?| (\})": r"\1\2",  # spaces round operators
    r"(?<=\d) ?([:-]) ?(?=\d)": r"\1",
    r"\^\{(\w)\}(?!\w)": r"^\1",
}


@lru_cache(maxsize=65536)
def clean(answer: str) -> str:
    """The answer without styles, spacing commands, quotation marks or a full stop. Its case is kept."""
    # Unicode's normal form alone would turn 10² into 102, and 1½ into 11/2.
    text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}", re.sub("(?<=[0-9])(?=[¼-¾⅐-⅞])", " ", answer))
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    for _ in range(3):  # styles may be nested
        text = _STYLED.sub(r"\1", re.sub(rf"(?<=\d)(?<!_\d)(?={_STYLE}\{{[a-zA-Z])", " ", text))  # 5\text{m}
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    # Quotation marks and Markdown's emphasis come in pairs.
    return re.sub(r"""^(["'`*]{1,3})(.+?)\.?\1$""", r"\2", text.strip().rstrip(". ")).strip() or text.strip()


def same_text(first: str, second: str) -> bool:
    """Whether two cleaned texts differ only in case, an article, abbreviation dots, hyphens or spacing."""
    return _unspaced(first) == _unspaced(second) or _folded(first) == _folded(second)


def _unspaced(text: str) -> str:
    return re.sub(r"(?<!\w) | (?!\w)|(?<=\d) (?=[^\W\d])", "", text)  # "5 m" is "5m", but "1 2" is not "12"


def _folded(text: str) -> str:
    if "\\" in text:  # in LaTeX, such as a matrix, case matters
        return text
    letter = r"[^\W\d]"
    text = re.sub(rf"^(?:the|an?) (?={letter}{{3}})", "", text.casefold())
    text = re.sub(rf"(?<={letter})-(?={letter}{{2}})", " ", text)  # light-blue
    text = re.sub(rf"(?<={letter}{{2}})(?:\. ?(?!\d)|!$)", " ", text)  # Dr. Smith, Stop!
    text = re.sub(r" ?([^\w ]) ?|(?<=\d) (?=[ap]\.?m$)", r"\1", text)  # spaces round punctuation, 5 pm
    return re.sub(rf"(?<={letter})(?:\.(?!\d)|_(?=\d))", "", text).strip()  # U.S., H_2O
