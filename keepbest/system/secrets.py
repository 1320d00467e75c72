"""The redaction step that comes before whatever is stored, logged or published, and the way back from it.

A secret is replaced by `${secret:NAME}`, which stands for that environment variable, or by `${secret}` where no
variable would bring it back. docs/security.md lists what counts as one.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Self
from urllib.parse import quote

from keepbest.errors import InputError

UNNAMED = "${secret}"
_REFERENCE = re.compile(r"\$\{secret:(\w+)\}")
_OF_A_DEFAULT = re.compile(r"\$\{secret(?:\^(\d))?\}")
_MARK = re.compile(r"\$\{(?:secret(?::\w+|\^\d)?|oc\.env:[^{}]*)\}")  # OmegaConf's is recorded as it was written.
_CHECK_DIGITS = re.compile(r"\$\{oc\.env:\w+ (\w+)\}")

# Names are matched in snake case. The more a name can mean, the more its value must look like a credential.
_SURE_NAME = re.compile(
    r"(passw(or)?ds?|passphrase|secrets?|credentials?|authorization|auth_string|(db|sql|smtp|user)_?pass|(^|_)pwd?"
    r"|(api|access|account|private|secret)_?keys?|(api|access|auth|bearer|hf|hub|refresh|session)_?tokens?)$"
)
_LIKELY_NAME = re.compile(r"(token|(^|_)(auth|sig|signature))$")
_POSSIBLE_NAME = re.compile(r"(^|_)(passw(or)?d|pass|secret|credentials?|creds|token|keys?|auth|pat|webhook)(_|$)")
_OTHER_NAME = re.compile(r"(^|_)((pad|eos|bos|unk|sep|cls|mask)_token|error)$")
_LONG_WORD = re.compile(r"[^\s<>\[\]|]{12,}")
_SHORT_MIXTURE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.-]{6,}")
_JOINED_WORDS = re.compile(r"[A-Za-z]{1,15}((_[A-Za-z]{1,15})+\d{0,2})?")
_EXPRESSION = re.compile(r"[$%<{].*|[A-Za-z]{0,20}([_.][A-Za-z]{0,20})*")
_RANDOM_RUN = re.compile(r"(?<![^\W_])(?=[^\W_]{12})[^\W_]*?\d[^\W\d_]")
_FILE = re.compile(r"(~|\.{0,2})/\S*\.\w{1,8}|\S+\.(json|pem|txt|ya?ml)")

_IN_TEXT = re.compile(
    r"https?://(?P<token>[^\s/:@{]{1,512})(?=(?::x-oauth-basic|:)?@)"
    r"|://(?:\$\{secret:\w+\}|[^\s/:{'\",]){0,256}:(?!\d+[/?#,;'\")\]])"
    r"(?P<password>\S{1,512}?)(?=@(?![^\s/@'\"]*@))"
    r"|\b(?:Bearer|Basic|Token) (?P<authorization>(?=\S*[\d=])[\w.~+/=-]{12,})"
)
_ASSIGNED = re.compile(
    r"""(?<![\w-])(?P<flag>--)?(?P<name>[A-Za-z_][\w-]{0,80}+)"""
    r"""(?:=|(?:['"]?: ?| = )(?=['"])|(?P<loose>: | = )|(?(flag)(?: |['"], (?=['"]))|(?!)))"""
    r"""(?=(?P<quote>['"])?(?P<value>(?(quote)[^'"\n]{1,4096}|[^\s&;,'"()\[\]]{1,4096}+(?![^\s&;,'")\]]))))"""
)

_learnt: dict[str, str] = {}  # The secrets that this process was given, each with the text that replaces it.


class Hidden(str):
    """The text that is recorded in place of a value. The value goes with it to a job's workers, but not into JSON."""

    value: Any

    def __new__(cls, text: str, value: Any, marks: Mapping[str, str] | None = None) -> Self:
        learn(marks or {})
        hidden = super().__new__(cls, text)
        hidden.value = value
        return hidden

    def __reduce__(self) -> tuple[Any, ...]:
        return Hidden, (str.__str__(self), self.value, learnt())


def is_secret(name: str, value: str) -> bool:
    """Whether a parameter, an argument or an environment variable of this name holds a secret in this value."""
    name = _snake_case(name)
    if not value.strip() or _MARK.search(value) or _FILE.fullmatch(value) or _OTHER_NAME.search(name):
        return False
    if _SURE_NAME.search(name):
        return not (name.endswith("pwd") and value.startswith("/"))
    if _LIKELY_NAME.search(name):
        return bool(
            (_LONG_WORD.fullmatch(value) or _SHORT_MIXTURE.fullmatch(value)) and not _JOINED_WORDS.fullmatch(value)
        )
    return bool(_POSSIBLE_NAME.search(name)) and _is_random(value)


def known() -> dict[str, str]:
    """The values that are replaced wherever they stand, longest first, each with the text that replaces it."""
    return _searched(tuple(os.environ.items()), tuple(_learnt.items()))


def without(values: Mapping[str, str], text: str) -> str:
    """`values` are those of `known`."""
    for value, mark in values.items():
        if value in text:
            text = text.replace(value, mark)
    return text


def holds_secret(data: bytes) -> bool:
    """For a file. Code has many assignments that only pass a secret on, and those do not count."""
    text = data.decode(errors="ignore")
    return any(value in text for value in known()) or any(_is_spelt_out(text[a:b]) for a, b, _ in _places(text))


def redact(text: str) -> str:
    """For a message or a line of a log."""
    return _redacted(text, known(), lambda name, value: UNNAMED)


def hide(value: Any, path: str = "", *, is_declared: bool = False, by_name: bool = True) -> Any:
    """JSON's kinds of value, with `Hidden` text in place of any that holds a secret. `path` has dots for nesting.

    From then on this process knows these secrets, and replaces them in any text.
    """
    if is_declared and value != "" and not has_mark(value):
        return _secret(value, path)
    values = known()

    def walk(inner: Any, path: str, name: str, near: tuple[str, ...] = ()) -> Any:
        """`near` are names that may speak for the value too: those above it, and the word before it in a list."""
        if isinstance(inner, Mapping):
            return {key: walk(one, f"{path}.{key}", str(key), (*near, name)) for key, one in inner.items()}
        if isinstance(inner, list | tuple):
            before = [one[-100:] if isinstance(one, str) else "" for one in (None, *inner[:-1])]
            return [
                walk(one, f"{path}.{number}", word if word.startswith("--") else name, (*near, word))
                for number, (one, word) in enumerate(zip(inner, before, strict=False))
            ]
        if hasattr(inner, "get_secret_value"):
            return hide(inner.get_secret_value(), path, is_declared=True)
        if by_name and type(inner) is int and inner >= 1000 and _snake_case(name).endswith("password"):
            return _secret(inner, path)
        if not isinstance(inner, str) or isinstance(inner, Hidden):
            return inner
        if by_name and (is_secret(name, inner) or (_is_random(inner) and any(is_secret(one, inner) for one in near))):
            return _secret(inner, path)
        text = _redacted(inner, values, lambda part, found: _secret(found, f"{path}.{part}"))
        if text != inner and (text.count(UNNAMED) > inner.count(UNNAMED) or inner in os.environ.values()):
            return _secret(inner, path)
        return inner if text == inner else Hidden(text, inner)

    return walk(value, path, path.rpartition(".")[2])


def noted(params: dict[str, Any]) -> dict[str, Any]:
    """The same parameters, with plain text for any SecretStr. From now on this process knows their secrets."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(one) for key, one in value.items()}
        if isinstance(value, list):
            return [plain(one) for one in value]
        return value.value if isinstance(value, Hidden) else value

    return dict(plain(hide(params, "params")))


def learnt() -> dict[str, str]:
    """For a driver on this machine, which passes them to `learn`."""
    return dict(_learnt)


def learn(marks: Mapping[str, str]) -> None:
    for value, mark in marks.items():
        _learnt.pop(value, None)  # The newest comes last.
        _learnt[value] = mark


def _secret(value: Any, path: str) -> Hidden:
    """It is named for a variable that holds it now, or else for its path."""
    text = value if isinstance(value, str) else json.dumps(value)
    holders = sorted(
        (name != _variable_for(path), not is_secret(name, text), name)
        for name, held in os.environ.items()
        if held == text and name.isidentifier()
    )
    is_held = holders and (not all(holders[0][:2]) or _is_distinctive(text))
    mark = f"${{secret:{holders[0][2]}}}" if is_held else reference_to(path)
    return Hidden(mark, value, {text: mark})


def reference_to(path: str) -> str:
    """To a variable that is named for the path. One that is set now holds something else, as USER or HOME may."""
    name = _variable_for(path)
    return f"${{secret:{'PARAMS_' * (name in os.environ)}{name}}}"


def _variable_for(path: str) -> str:
    """`DB_PASSWORD` for `params.db.password`."""
    return _snake_case(path.strip(".").removeprefix("params.")).upper() or "SECRET"


def from_default(hidden: Hidden, levels: int) -> Hidden:
    """For a secret that a default gave, and will give again. The default is that of the parameter `levels` above it."""
    return Hidden(_REFERENCE.sub(f"${{secret^{levels}}}" if levels else UNNAMED, hidden), hidden.value)


def levels_to_default(value: object) -> int | None:
    found = _OF_A_DEFAULT.search(value) if isinstance(value, str) else None
    return int(found[1] or 0) if found else None


def has_mark(value: object) -> bool:
    return isinstance(value, str) and "${secret" in value and bool(_MARK.search(value))


def reveal(value: Any, path: str, *, derived: bool = False) -> Any:
    """The reverse of `hide`, as far as it is a matter of environment variables.

    A value that is `derived` from a job's parameters may also take the secrets that were given among those.
    """
    if isinstance(value, Hidden):
        return value.value
    if isinstance(value, Mapping):
        return {key: reveal(one, f"{path}.{key}", derived=derived) for key, one in value.items()}
    if isinstance(value, list):
        return [reveal(one, f"{path}.{number}", derived=derived) for number, one in enumerate(value)]

    def look_up(found: re.Match[str]) -> str:
        given = [secret for secret, mark in _learnt.items() if mark == found[0]] if derived else []
        if not (secret := os.environ.get(found[1]) or (given[-1] if given else None)):
            other_way = "" if derived else f", or give {path} itself"
            raise InputError(
                f"{path} holds a secret, which is never recorded or sent to a cluster. "
                f"Set the environment variable {found[1]} where the job runs{other_way}."
            )
        learn({secret: found[0]})
        return secret

    return _REFERENCE.sub(look_up, value) if has_mark(value) else value


def alike(first: Any, second: Any) -> bool:
    """Equal but for their secrets, which may be renewed at any time."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(alike(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(alike, first, second))
    digits = [_CHECK_DIGITS.findall(one) for one in (first, second) if isinstance(one, str)]
    if len(digits) == 2 and all(digits) and digits[0] != digits[1]:
        return False
    for one, other in ((first, second), (second, first)):
        if isinstance(one, str) and len(parts := _MARK.split(one)) > 1 and other is not None:
            pattern = ".+".join(map(re.escape, parts))
            if parts == ["", ""] or (isinstance(other, str) and re.fullmatch(pattern, other, re.DOTALL)):
                return True
    return bool(first == second)


def _redacted(text: str, values: Mapping[str, str], mark: Callable[[str, str], str]) -> str:
    """`mark` is given the name and the value of each secret that only its place in the text gives away."""
    text = without(values, text)
    parts, done = [], 0
    for start, end, name in sorted(_places(text)):
        if start >= done:
            parts += [text[done:start], mark(name, text[start:end])]
            done = end
    return "".join([*parts, text[done:]])


def _places(text: str) -> list[tuple[int, int, str]]:
    """The start, the end and the name of each secret that its place gives away."""
    if not any(sign in text for sign in (":", "=", "--", "Bearer ", "Basic ", "Token ")):  # This spares most text.
        return []
    places = [(*found.span(name), name) for found in _IN_TEXT.finditer(text) if (name := found.lastgroup)]
    for found in _ASSIGNED.finditer(text):
        value = found["value"]  # After a colon or a spaced sign there is mostly prose or code.
        is_value = _is_spelt_out(value) if found["loose"] else value not in ("None", "null", "True", "False")
        if is_value and is_secret(found["name"], value):
            places.append((*found.span("value"), found["name"]))
    return [place for place in places if not text.startswith(("{", "${"), place[0])]  # Such a value is a template's.


@functools.lru_cache(maxsize=1)
def _searched(environment: tuple[tuple[str, str], ...], learnt: tuple[tuple[str, str], ...]) -> dict[str, str]:
    marks: dict[str, str] = {}
    for name, value in sorted(environment, reverse=True):
        parts = [value[start:end] for start, end, _ in _places(value)]
        marks = dict.fromkeys(filter(_is_spelt_out, parts), UNNAMED) | marks
        if parts or is_secret(name, value):
            marks[value] = f"${{secret:{name}}}" if name.isidentifier() else UNNAMED
    marks |= dict(learnt)
    for value in list(marks):
        for spelling in (quote(value, safe="", errors="replace"), repr(value)[1:-1], *value.split("\n")):
            if value.strip() == spelling.strip() or (len(spelling) >= 16 and " " not in spelling):
                marks.setdefault(spelling.strip(), UNNAMED)
    return {value: marks[value] for value in sorted(filter(_is_distinctive, marks), key=len, reverse=True)}


def _is_random(value: str) -> bool:
    is_word = _LONG_WORD.fullmatch(value) and not value.startswith("/")
    return bool(is_word and _RANDOM_RUN.search(value) and not re.search(r"\.[a-z]\w{0,7}$", value))


def _is_spelt_out(value: str) -> bool:
    """Whether it is a secret itself, and no name or placeholder for one."""
    return _is_distinctive(value) and not _EXPRESSION.fullmatch(value)


def _is_distinctive(value: str) -> bool:
    """A password such as "postgres" or "123456" would be found in text that has nothing to do with it."""
    return len(value) >= 12 or (len(value) >= 6 and not value.isalpha() and any(map(str.isalpha, value)))


@functools.lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()).strip("_")
