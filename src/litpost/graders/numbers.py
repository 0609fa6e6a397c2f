"""Reading the number that a text gives as its answer."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) - )?                             # a sign, but not the dash of 3-4
    (?: \\[dt]?frac (?: \{ (?P<top> -?\d{1,99} ) \} \{ (?P<bottom> \d{1,99} ) \} | (?P<pair> \d\d ) )
      | (?P<digits> (?: \d{1,3} (?: ,\d{3} )+ (?!\d) | \d+ ) (?: \.\d+ )? | (?<![\w.]) \.\d+ )
        (?: (?P<exponent> [eE] [-+]? \d{1,3} ) (?!\d) | / (?P<divisor> \d{1,99} ) (?!\d|[.,]\d) )?
    )
    """,
    re.VERBOSE,
)
_MARKED = re.compile(
    r"""
    # Not a Markdown heading, such as "#### Step 1" or "#### 1. Add them".
      \#\#\#\# (?! [ \t]* \d+ [.):] [ ]+ \S ) [ \t]* (?P<line> [-.\d] [^\n(]* )
    | \\boxed \{ (?P<boxed> (?: [^{}] | \{ (?: [^{}] | \{ [^{}]{0,99} \} ){0,99} \} ){0,999} ) \}
    | <answer> (?P<tagged> (?: (?! <answer> | \\boxed ) . )*? ) </answer>
    """,
    re.VERBOSE | re.DOTALL,
)
_DECORATION = re.compile(r"\\?[$€£%]|\*\*|\\[!,;()\[\]]|\\(?:text|textbf|mathrm|mathbf)\b|\^\{?\\circ\}?")
_MOST_DIGITS = 1000


def final_number(text: str) -> Fraction | None:
    """The marked answer if there is one, or else the last number."""
    text = _plain(text)
    if (marked := _marked(text)) is not None:
        return _only_number(marked)
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def stated_number(text: str) -> Fraction | None:
    """The marked answer if there is one, or else the only number."""
    text = _plain(text)
    marked = _marked(text)
    return _only_number(text if marked is None else marked)


def _plain(text: str) -> str:
    return _DECORATION.sub("", text).replace("{,}", ",").replace("\u2212", "-")


def _marked(text: str) -> str | None:
    matches = list(_MARKED.finditer(text))
    return matches[-1][matches[-1].lastgroup or 0] if matches else None


def _only_number(text: str) -> Fraction | None:
    """None for a list, a power or any other expression, whose digits are not its value."""
    text = text.rpartition("=")[2]
    numbers = list(_NUMBER.finditer(text))
    if len(numbers) != 1 or re.search(r"\^|\\[a-zA-Z]|[√π]", _NUMBER.sub("", text)):
        return None
    return _value(numbers[0])


def _value(number: re.Match[str]) -> Fraction | None:
    parts = number.groupdict(default="")
    top = parts["top"] or parts["pair"][:1] or parts["digits"].replace(",", "") + parts["exponent"]
    bottom = int(parts["bottom"] or parts["pair"][1:] or parts["divisor"] or 1)
    if len(top) > _MOST_DIGITS or bottom == 0:
        return None
    return Fraction(top) / (-bottom if parts["minus"] else bottom)
