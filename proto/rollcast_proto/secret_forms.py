"""Recognises a secret by its key, or by its pattern inside a string."""

import functools
import re
from collections.abc import Iterator
from enum import IntEnum

MIN_SECRET_LENGTH = 6
"""A shorter number or text would also be found in ordinary numbers and words."""


class Suspicion(IntEnum):
    """How strongly a key suggests that its value is a secret."""

    NONE = 0
    UNLESS_A_NAME = 1  # `goal_key` may name a part of the observation, and `weather_key` may unlock an API
    CERTAIN = 2


_SERVICES = (
    "openai|anthropic|claude|gemini|google|azure|aws|gcp|s3|hf|huggingface|wandb|github|gitlab|slack|stripe|"
    "cohere|mistral|groq|openrouter|deepseek"
)
_GUARDED = (
    "api|access|private|secret|auth|licen[cs]e|app|client|consumer|account|subscription|service|master|admin|"
    f"signing|encryption|session|ssh|db|user|{_SERVICES}"
)
_VARIANT = r"\d*(_(v?\d+|prod|production|dev|test|staging|live|old|new|backup|value|string))*"
_CERTAIN = re.compile(
    rf"(^|_)(({_GUARDED})_?(keys?|token|pass|pw|pin)|(api|access|auth)_?tokens|token|credentials?|creds"
    rf"|authorization|auth|bearer|jwt|cookie|passcode){_VARIANT}$"
    r"|(^|_)secrets?(_|$)|(pass(word|wd|phrase)|pwd)s?\d*(_|$)|(api_?key|secret)$|^(pass|pw)$"
)
_POSSIBLE = re.compile(rf"(^|_)(key|pass|pin|pat|sig|signature|cookies|session_?id|licen[cs]e){_VARIANT}$")
_HARMLESS = re.compile(
    r"(^|_)(sort|order|group|index|lookup|cache|public|primary|foreign|partition|obs|observation|state|goal|reward"
    r"|action|mask|info|image|camera|input|output|label|target|feature|metric|rng|prng|random|seed"
    r"|task|level|scene|scenario|layout)_key$"
    r"|(^|_)(pad|padding|bos|eos|eot|unk|sep|cls|mask|start|end|stop|blank|empty|special|image|action|target"
    r"|first|last|next|player)_token$"
)
_WORD = r"([A-Z]?[a-z]{1,14}|[A-Z]{1,5})\d?|\d{1,2}"
_CAMEL_CASE = r"[A-Z]?[a-z]{2,12}([A-Z][a-z]{1,11}){1,2}"
_NAME = re.compile(rf"(?!(?i:.*(secret|passw)))(({_WORD})([_./]({_WORD}))*|{_CAMEL_CASE}|.{{1,5}})")
"""An ordinary identifier, such as `name`, `robot0_eef_pos` or `ArrowUp`."""

_TOKENS = (
    r"sk-[\w-]{16,}", r"[sr]k_(live|test)_\w{10,}", r"(gh[pousr]|hf|gsk|npm|r8)_[A-Za-z0-9]{20,}",
    r"(github_pat|wandb_v1)_\w{20,}", r"(glpat|pypi|xox[abprs])-[\w-]{16,}", r"A[KS]IA[A-Z0-9]{16}",
    r"AIza[\w-]{30,}", r"ya29\.[\w.-]{20,}", r"dapi[0-9a-f]{32}", r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
)  # fmt: skip
_FORMS = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![\w-])(?P<secret>{'|'.join(_TOKENS)})",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*(?P<secret>[\w+/=\s\\]*[\w+/=])",
        r"\b[Bb]earer(\s|%20)+(?P<secret>(?![a-z]{1,12}(\s|$))[\w.~+/=-]{6,})",
        # scheme://user:password@host, where the password may hold an @ or a slash, but is no port
        r"://[^\s/:]{0,256}:(?!\d+[/?])(?P<secret>[^\s/\"]{1,256}|[^\s@\"]{1,256})@",
        r"://[^\s/:]{0,256}:(?!\d+[/?])(?P<secret>[^\s?\"]{1,256})@",
        r"://(?P<secret>[\w-]{16,256})@",
        r"^(?!mailto:)[\w.-]{1,64}:(?P<secret>[^\s/]{1,256})@(?!sha256:)[A-Za-z\d]\S*$",
        r"\bjdbc:oracle:\w+:\w+/(?P<secret>[^\s@]+)@",
        r"(hooks\.slack\.com/services|/api/webhooks)/(?P<secret>[\w/-]{16,})",
    )
]
_LABEL = re.compile(
    r"""(?<![\w.-])(?P<key>[\w.-]{1,80}+)(?P<sign>=(?!=)|["']?\s*[:=]\s*(?=b?["'])|["']?: | )"""
)
_QUOTED = re.compile(r"""b?(["'])(?P<secret>(\\.|(?!\1)[^\\\n])+)\1""")
_BARE = re.compile(r"""((Bearer|Basic|Token) )?(?P<secret>[^\s&;"']*[^\s&;"',.)\]}])""")
_FIELD = re.compile(r"""(?P<secret>\{[^}\n]*\}|[^;\n"']+(?=;)|[^\s;"']+)""")
"""A field of a connection string, such as `Server=db;Password=two words;`."""
_PLACEHOLDER = re.compile(r"\$?\{[\w.\[\]!:]*\}?|\$[A-Z_]+|%s|<.*|self\..*|None|True|False|VALUE|str")
_NUMBER = re.compile(r"-?\d{1,5}|-?\d*\.\d+(e-?\d+)?")


@functools.lru_cache(4096)
def suspicion_of(key: str) -> Suspicion:
    """Judge a key in any style, such as `api_key`, `apiKey`, `X-API-Key` or `env.kwargs.HF_TOKEN`."""
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[- ]", "_", key.rpartition(".")[2]).lower()
    if _HARMLESS.search(words):
        return Suspicion.NONE
    if _CERTAIN.search(words):
        return Suspicion.CERTAIN
    return Suspicion.UNLESS_A_NAME if _POSSIBLE.search(words) else Suspicion.NONE


def is_secret(value: object, suspicion: Suspicion) -> bool:
    """Whether all of `value` is a secret. A long integer may be a password, but a short one is an id."""
    if not suspicion or not isinstance(value, str | int):
        return False
    if isinstance(value, int):
        return len(str(value)) >= MIN_SECRET_LENGTH
    return bool(value) and (suspicion is Suspicion.CERTAIN or not _NAME.fullmatch(value))


def secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Find the spans of `text` that match a secret's pattern. They may overlap."""
    for form in _FORMS:
        yield from (found.span("secret") for found in form.finditer(text))
    for label in _LABEL.finditer(text):
        if (suspicion := suspicion_of(label["key"])) and (span := _labelled_span(text, label, suspicion)):
            yield span


def _labelled_span(text: str, label: re.Match[str], suspicion: Suspicion) -> tuple[int, int] | None:
    """The value of `key=value`, `key: value` or `--key value`, unless it is a placeholder."""
    if label["sign"] == " " and not (label["key"].startswith("--") and suspicion is Suspicion.CERTAIN):
        return None
    is_field = label["sign"] == "=" and text.endswith((";", "; "), 0, label.start())
    found = _QUOTED.match(text, label.end()) or (_FIELD if is_field else _BARE).match(text, label.end())
    if found is None or not is_secret(value := found["secret"], suspicion):
        return None
    if not is_field and (_PLACEHOLDER.fullmatch(value) or _NUMBER.fullmatch(value)):
        return None
    return found.span("secret")
