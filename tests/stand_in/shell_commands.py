"""The simple commands of a shell script, those inside `$(...)` too, without running it."""

import re

_HEREDOC = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?(.*?\n).*?^\s*\1$", re.DOTALL | re.MULTILINE)
_REDIRECTION = re.compile(r"\d?(>>?|<+)&?\s*(\"[^\"]*\"|[^\s;|&)]+)")


def simple_commands(script):
    """Each is a list of words, unquoted. A substitution's place is taken by `$_`."""
    found = []
    _scan(_HEREDOC.sub(r"\2", script).replace("\\\n", " ") + "\n", 0, found)
    return found


def _scan(text, at, found):
    """Read up to an unmatched `)`, and return the position after it."""
    words, word, is_quoted = [], None, False
    while at < len(text):
        char, at = text[at], at + 1
        if text.startswith("$(", at - 1):
            word, at = (word or "") + "$_", _scan(text, at + 1, found)
        elif char == "\\":
            word, at = (word or "") + text[at], at + 1
        elif char == '"':
            word, is_quoted = word or "", not is_quoted
        elif is_quoted:
            word += char
        elif char == "'":
            end = text.index("'", at)
            word, at = (word or "") + text[at:end], end + 1
        elif char == "#" and word is None:
            at = text.index("\n", at)
        elif char == "(":
            at = _scan(text, at, found)
        elif (
            word is None
            and "(" not in text[at : at + 1]
            and (to := _REDIRECTION.match(text, at - 1))
        ):
            at = to.end()
        elif char in " \t\n;|&)":
            words, word = words + ([] if word is None else [word]), None
            if char not in " \t":
                found += [words] if words else []
                words = []
            if char == ")":
                break
        else:
            word = (word or "") + char
    return at
