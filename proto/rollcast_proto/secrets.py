"""Keeping keys and passwords out of what is shared.

Settings leave through `without_secrets`, whose result depends on them alone. Any other text leaves through
`scrubbed`, which also hides every secret that this process has seen in its settings or its environment.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar, cast
from urllib.parse import quote, quote_plus, unquote

from rollcast_proto.arguments import TAG, is_tagged
from rollcast_proto.secret_forms import SHORTEST, Suspicion, is_secret, secret_spans, suspicion_of

HIDDEN = "<secret>"
"""What stands in a secret's place."""

T = TypeVar("T")

_DISTINCT = 12
"""A secret of this length is no ordinary word, so it is hidden wherever else it occurs."""

_PATH = re.compile(r"(~|\.{0,2}|[A-Za-z]:)([/\\][^/\\+=]+)+[/\\]?|[\w/\\-]+\.(key|pem|json)")
"""Such a variable, as PWD or ROLLCAST_KEY, only says where something is."""

_known: frozenset[str] = frozenset()
_variables_seen = 0

Visit = Callable[[Any, str, Suspicion], Any]
"""Gets a text or a number, its dotted key and what that key says of it, and gives what takes its place."""


def without_secrets(settings: Any) -> Any:
    """Of a URL or a connection string, only the password is hidden."""
    repeated = {text for _, text in find_secrets(settings) if len(text) >= _DISTINCT}

    def hide(value: Any, path: str, suspicion: Suspicion) -> Any:
        return HIDDEN if is_secret(value, suspicion) else _hide_text(repeated, value, path, suspicion)

    return _walk(settings, hide)


def with_secrets(value: Any, source: Any) -> Any:
    """`value` with what is hidden in it taken from the same place in `source`, as far as that has it."""
    if isinstance(value, dict) and isinstance(source, dict):
        return {key: with_secrets(item, source.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(source, list) and len(value) == len(source):
        return list(map(with_secrets, value, source))
    if isinstance(value, str) and HIDDEN in value and isinstance(source, str | int):
        shown = ".+".join(map(re.escape, value.split(HIDDEN)))
        return source if re.fullmatch(shown, str(source), re.DOTALL) else value
    return value


def find_secrets(settings: Any) -> list[tuple[str, str]]:
    """Each one's dotted key, and its text. That is `HIDDEN` for one that has been taken out."""
    found: list[tuple[str, str]] = []

    def note(value: Any, path: str, suspicion: Suspicion) -> None:
        text = value if isinstance(value, str) else ""
        if HIDDEN in text:
            found.append((path, HIDDEN))
        elif is_secret(value, suspicion):
            found.append((path, str(value)))
        found.extend((path, text[start:end]) for start, end in secret_spans(text))

    _walk(settings, note)
    return found


def has_secrets(settings: Any) -> bool:
    return bool(find_secrets(settings))


def learn_secrets(settings: Any) -> None:
    """From now on, `scrubbed` hides those that these hold, also as Python, JSON and URLs quote them."""
    global _known
    for _, text in find_secrets(settings):
        url_forms = quote(text, "", errors="replace"), quote_plus(text, errors="replace"), unquote(text)
        forms = {text, text.strip(), repr(text)[1:-1], json.dumps(text)[1:-1], *url_forms}
        if len(text) >= SHORTEST and text != HIDDEN:
            _known |= {form for form in forms if len(form) >= SHORTEST}


def scrubbed(value: T) -> T:
    """A text, or the texts in lists and tables, with no secrets. Numbers stay, and JSON stays JSON."""
    _learn_from_environment()
    return cast(T, _walk(value, partial(_hide_text, _known)))


def _learn_from_environment() -> None:
    """An env may read its key from a variable, which a `.env` file may set at any time."""
    global _variables_seen
    if len(os.environ) != _variables_seen:
        _variables_seen = len(os.environ)
        variables = os.environ.copy().items()
        learn_secrets({name: text for name, text in variables if not _PATH.fullmatch(text)})


def _walk(value: Any, visit: Visit, path: str = "", suspicion: Suspicion = Suspicion.NONE) -> Any:
    if is_tagged(value) and isinstance(form := value[TAG], list):  # an array's dtype is no secret
        items = form[1:] if form[:1] == ["array"] else _walk(form[1:], visit, path, suspicion)
        return {TAG: [*form[:1], *items]}
    if isinstance(value, Mapping):
        inherited = suspicion if suspicion is Suspicion.CERTAIN else Suspicion.NONE
        named = {"value": _beside(value.get("name") or value.get("key"))}  # as in a container's variables
        return {
            key: _walk(
                item,
                visit,
                f"{path}.{key}".lstrip("."),
                inherited or named.get(key) or suspicion_of(str(key)),
            )
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        # A flag is the key of the argument after it, and the first of a pair, as in headers, of the second.
        said = [Suspicion.NONE] + [
            suspicion_of(item)
            if isinstance(item, str) and item[:2] == "--"
            else _beside(len(value) == 2 and item)
            for item in value
        ]
        return [_walk(item, visit, path, max(suspicion, own)) for own, item in zip(said, value, strict=False)]
    return visit(value, path, suspicion)


def _beside(name: Any) -> Suspicion:
    """What a name says of the value beside it. That may be just another name, as in a list of keys."""
    is_credential = isinstance(name, str) and suspicion_of(name) is Suspicion.CERTAIN
    return Suspicion.UNLESS_A_NAME if is_credential else Suspicion.NONE


def _hidden(text: str, known: Iterable[str]) -> str:
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return _hidden_in_json(text, known)
    pieces, done = [], 0
    for start, end in sorted([*secret_spans(text), *_occurrences(text, known)]):
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _hide_text(known: Iterable[str], value: Any, path: str, suspicion: Suspicion) -> Any:
    if not isinstance(value, str):
        return value
    return HIDDEN if is_secret(value, suspicion) else _hidden(value, known)


def _hidden_in_json(text: str, known: Iterable[str]) -> str:
    if (clean := _walk(value := json.loads(text), partial(_hide_text, known))) == value:
        return text
    return json.dumps(clean, indent=2 if "\n" in text.strip() else None) + text[len(text.rstrip()) :]


def _occurrences(text: str, known: Iterable[str]) -> Iterator[tuple[int, int]]:
    for secret in known:
        if secret in text:
            # A short one may be part of an ordinary word or number, or of HIDDEN itself.
            short = rf"(?<![A-Za-z\d<])(?<!\d\.){re.escape(secret)}(?![A-Za-z\d])"
            pattern = re.escape(secret) if len(secret) >= _DISTINCT else short
            yield from (found.span() for found in re.finditer(pattern, text))
