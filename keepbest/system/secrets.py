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
_MARK = re.compile(r"\$\{(?:secret(?::\w+)?|oc\.env:[^{}]*)\}")  # OmegaConf's is recorded as it was written.

# Names are matched in snake case. The more a name can mean, the more its value must look like a credential.
_SURE_NAME = re.compile(
    r"(passw(or)?ds?|passphrase|secrets?|credentials?|authorization|auth_string|(db|sql|smtp|user)_?pass|(^|_)pwd"
    r"|(api|access|account|private|secret)_?keys?|(api|access|auth|bearer|hf|hub|refresh|session)_?token)$"
)
_LIKELY_NAME = re.compile(r"(token|(^|_)(auth|sig|signature))$")
_POSSIBLE_NAME = re.compile(r"(^|_)(passw(or)?d|pass|secret|credentials?|creds|token|keys?|auth|pat|webhook)(_|$)")
_SPECIAL_TOKEN = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask)_token$")
_LONG_WORD = re.compile(r"[^\s<>\[\]|]{12,}")
_RANDOM_RUN = re.compile(r"(?<![^\W_])(?=[^\W_]{12})[^\W_]*?\d[^\W\d_]")
_FILE = re.compile(r"(~|\.{0,2})/\S*\.\w{1,8}|\S+\.(json|pem|txt|ya?ml)")

_IN_TEXT = re.compile(
    r"https?://(?P<token>[^\s/:@{]{1,512})(?=(?::x-oauth-basic|:)?@)"
    r"|://(?:\$\{secret:\w+\}|[^\s/:@{]){0,256}:(?!\d+[/?#,;'\")\]])(?P<password>\S{1,512}?)(?=@(?![^\s/@'\"]*@))"
    r"|\b(?:Bearer|Basic) (?P<authorization>(?=\S*[\d=])[\w.~+/=-]{12,})"
)
_ASSIGNED = re.compile(
    r"""(?<![\w-])(?P<flag>--)?(?P<name>[A-Za-z_][\w-]{0,80}+)"""
    r"""(?:=|['"]: ?(?=['"])|(?(flag)(?: |['"], (?=['"]))|(?!)))"""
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
    if not value.strip() or _MARK.search(value) or _FILE.fullmatch(value) or _SPECIAL_TOKEN.search(name):
        return False
    if _SURE_NAME.search(name):
        return not (name.endswith("pwd") and value.startswith("/"))
    if _LIKELY_NAME.search(name):
        return bool(_LONG_WORD.fullmatch(value) or re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w.-]{6,}", value))
    is_path = value.startswith("/") or re.search(r"\.[a-z]\w{0,7}$", value)
    return bool(
        _POSSIBLE_NAME.search(name) and _LONG_WORD.fullmatch(value) and _RANDOM_RUN.search(value) and not is_path
    )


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
    return any(os.fsencode(value) in data for value in known())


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

    def walk(inner: Any, path: str, name: str) -> Any:
        def name_of(key: str) -> str:
            return name if _SURE_NAME.search(_snake_case(name)) else key

        if isinstance(inner, Mapping):
            return {key: walk(one, f"{path}.{key}", name_of(str(key))) for key, one in inner.items()}
        if isinstance(inner, list | tuple):
            # In a command line, a flag names the word that follows it.
            flags = [one if isinstance(one, str) and one.startswith("--") else name for one in (None, *inner)]
            return [walk(one, f"{path}.{number}", name_of(flags[number])) for number, one in enumerate(inner)]
        if hasattr(inner, "get_secret_value"):
            return hide(inner.get_secret_value(), path, is_declared=True)
        if not isinstance(inner, str) or isinstance(inner, Hidden):
            return inner
        if by_name and is_secret(name, inner):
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


def has_mark(value: object) -> bool:
    return isinstance(value, str) and "${secret" in value and bool(_MARK.search(value))


def reveal(value: Any, path: str, *, derived: bool = False) -> Any:
    """The reverse of `hide`. A key whose value is `${secret}` is left out, so that its default applies.

    A value that is `derived` from a job's parameters may also take the secrets that were given among those.
    """
    if isinstance(value, Hidden):
        return value.value
    if isinstance(value, Mapping):
        kept = (key for key, one in value.items() if isinstance(one, Hidden) or not (has_mark(one) and UNNAMED in one))
        return {key: reveal(value[key], f"{path}.{key}", derived=derived) for key in kept}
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
    for one, other in ((first, second), (second, first)):
        if isinstance(one, str) and len(parts := _MARK.split(one)) > 1 and other is not None:
            pattern = ".+".join(map(re.escape, parts))
            if parts == ["", ""] or (isinstance(other, str) and re.fullmatch(pattern, other, re.DOTALL)):
                return True
    return bool(first == second)


def _redacted(text: str, values: Mapping[str, str], mark: Callable[[str, str], str]) -> str:
    """`mark` is given the name and the value of each secret that only its place in the text gives away."""
    text = without(values, text)
    if not any(sign in text for sign in (":", "=", "--", "Bearer ", "Basic ")):  # Most text can skip the patterns.
        return text
    places = [(*found.span(name), name) for found in _IN_TEXT.finditer(text) if (name := found.lastgroup)]
    places += [
        (*found.span("value"), found["name"])
        for found in _ASSIGNED.finditer(text)
        if is_secret(found["name"], found["value"]) and found["value"] not in ("None", "null", "True", "False")
    ]
    parts, done = [], 0
    for start, end, name in sorted(places):
        if start >= done and not re.match(r"\$?\{", value := text[start:end]):  # Such a value is a template's.
            parts += [text[done:start], mark(name, value)]
            done = end
    return "".join([*parts, text[done:]])


@functools.lru_cache(maxsize=1)
def _searched(environment: tuple[tuple[str, str], ...], learnt: tuple[tuple[str, str], ...]) -> dict[str, str]:
    marks: dict[str, str] = {}
    for name, value in sorted(environment, reverse=True):
        _redacted(value, {}, lambda _, found: marks.setdefault(found, UNNAMED))
        if is_secret(name, value):
            marks[value] = f"${{secret:{name}}}" if name.isidentifier() else UNNAMED
    marks |= dict(learnt)
    for value in list(marks):
        for spelling in (quote(value, safe="", errors="replace"), repr(value)[1:-1], *value.split("\n")):
            if value.strip() == spelling.strip() or (len(spelling) >= 16 and " " not in spelling):
                marks.setdefault(spelling.strip(), UNNAMED)
    return {value: marks[value] for value in sorted(filter(_is_distinctive, marks), key=len, reverse=True)}


def _is_distinctive(value: str) -> bool:
    """A password such as "postgres" or "123456" would be found in text that has nothing to do with it."""
    return len(value) >= 16 or (len(value) >= 6 and not value.isalpha() and any(map(str.isalpha, value)))


@functools.lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()).strip("_")
