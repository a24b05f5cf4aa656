"""Redacts API keys and passwords from whatever is shared.

Settings go through `without_secrets`, whose result depends on them alone. Any other text goes through
`scrubbed`, which also hides every secret that this process has seen in settings or environment variables.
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
from rollcast_proto.secret_forms import MIN_SECRET_LENGTH, Suspicion, is_secret, secret_spans, suspicion_of

HIDDEN = "<secret>"
"""The placeholder for a redacted secret."""

T = TypeVar("T")

_UNIQUE_LENGTH = 12
"""A secret of this length is no ordinary word, so it is hidden wherever else it occurs."""

_PATH = re.compile(r"(~|\.{0,2}|[A-Za-z]:)([/\\][^/\\+=]+)+[/\\]?|[\w/\\-]+\.(key|pem|json)")
"""An environment variable that holds a path, such as PWD or ROLLCAST_KEY, is not a secret."""

_known: frozenset[str] = frozenset()
_variables_seen = 0

Visit = Callable[[Any, str, Suspicion], Any]
"""Takes a string or a number, its dotted key and that key's suspicion, and returns the replacement."""


def without_secrets(settings: Any) -> Any:
    """Redact the secrets in `settings`. In a URL or a connection string, only the password is hidden."""
    repeated = {text for _, text in find_secrets(settings) if len(text) >= _UNIQUE_LENGTH}

    def hide(value: Any, path: str, suspicion: Suspicion) -> Any:
        return HIDDEN if is_secret(value, suspicion) else _hide_text(repeated, value, path, suspicion)

    return _walk(settings, hide)


def with_secrets(value: Any, source: Any) -> Any:
    """Restore the redacted secrets in `value` from the same positions in `source`, where it has them."""
    if isinstance(value, dict) and isinstance(source, dict):
        return {key: with_secrets(item, source.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(source, list) and len(value) == len(source):
        return list(map(with_secrets, value, source))
    if isinstance(value, str) and HIDDEN in value and isinstance(source, str | int):
        shown = ".+".join(map(re.escape, value.split(HIDDEN)))
        return source if re.fullmatch(shown, str(source), re.DOTALL) else value
    return value


def find_secrets(settings: Any) -> list[tuple[str, str]]:
    """List each secret's dotted key and text. The text is `HIDDEN` if it has already been redacted."""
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
    """Make `scrubbed` hide the secrets in `settings`, also as Python, JSON and URLs would quote them."""
    global _known
    for _, text in find_secrets(settings):
        url_forms = quote(text, "", errors="replace"), quote_plus(text, errors="replace"), unquote(text)
        forms = {text, text.strip(), repr(text)[1:-1], json.dumps(text)[1:-1], *url_forms}
        if len(text) >= MIN_SECRET_LENGTH and text != HIDDEN:
            _known |= {form for form in forms if len(form) >= MIN_SECRET_LENGTH}


def scrubbed(value: T) -> T:
    """Redact a string, or the strings in nested containers. Numbers are kept, and JSON stays valid."""
    _learn_from_environment()
    return cast(T, _walk(value, partial(_hide_text, _known)))


def _learn_from_environment() -> None:
    """Learn the secrets in environment variables, to which a `.env` file may add at any time."""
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
        named = {"value": _after_name(value.get("name") or value.get("key"))}  # as in a container's variables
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
            else _after_name(len(value) == 2 and item)
            for item in value
        ]
        return [_walk(item, visit, path, max(suspicion, own)) for own, item in zip(said, value, strict=False)]
    return visit(value, path, suspicion)


def _after_name(name: Any) -> Suspicion:
    """How suspicious a name makes the value after it, which may just be another name in a list of keys."""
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
            pattern = re.escape(secret) if len(secret) >= _UNIQUE_LENGTH else short
            yield from (found.span() for found in re.finditer(pattern, text))
