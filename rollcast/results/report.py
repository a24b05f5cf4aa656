"""`rollcast report`: one HTML file on a trained policy, which needs no network and runs no script."""

import base64
import io
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rollcast.agent import Agent, load
from rollcast.estimates.estimate import Estimate
from rollcast.outputs import require_replaceable, writing
from rollcast.results.diagnosis import diagnose_agent
from rollcast.results.evaluation import Match, settings_for
from rollcast.results.judging import PAIRED_EPISODES, WORST_EPISODES, Judged, estimator_for, judge
from rollcast.results.players import RANDOM
from rollcast.results.plots import plot
from rollcast.results.reliance import played_inputs, reliance
from rollcast_config.settings import to_toml
from rollcast_policy.acting import Inputs
from rollcast_proto.errors import UsageError, missing_extra, printable
from rollcast_proto.secrets import without_secrets
from rollcast_runtime.csv_files import HELD_OUT_LOSS, read_rows
from rollcast_runtime.files import read_json, replace_file
from rollcast_runtime.trust import trusting

MOST_VIDEO_BYTES = 20 << 20
SHOWN_INPUTS = 12
_HEADLINES = {
    "better": "Better than {}",
    "worse": "Worse than {}",
    "unclear": "Not clearly different from {}",
}


def report(
    run: str | Path,
    out: str | Path | None = None,
    *,
    at: str | int = "last",
    baseline: str | Path | Callable[[Any], Any] | None = None,
    data: Any = None,
    env: str | Callable[..., Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    sample: bool = False,
    config: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Path:
    """Write the report, and give its path. The arguments are those of `evaluate`.

    With an env the policy is played, by default beside random play. With `data` its return is estimated.
    """
    try:
        import jinja2
    except ImportError:
        raise missing_extra("rollcast report", "plot") from None
    folder, settings = Path(run), settings_for(env, config)
    path = Path(out or (folder.with_suffix(".html") if folder.is_file() else folder / "report.html"))
    require_replaceable(path, ".html")
    with trusting(trust):
        agent = load(run, at)
        seed = agent.config.seed if seed is None else seed
        of_data = {key: own for key, own in settings.items() if key in ("columns", "limits")}
        of_env = {key: own for key, own in settings.items() if key != "columns" or data is None}
        estimate, judged, match, samples = None, None, None, list[Inputs]()
        if data is not None:
            estimator = estimator_for(agent, data, of_data, seed)
            estimate, samples = (
                estimator(agent, sample),
                [shown for _, shown, _ in estimator.decisions(agent)],
            )
        # An exclusive env may be a real machine, which nobody expects a report to move.
        has_env = agent.config.env.id and not agent.config.env.exclusive
        if has_env or baseline is not None or of_env.keys() - {"limits"}:
            match = Match(agent, seed, sample, of_env)
            if baseline is None and data is None and not (agent.spec.agents or match.config.env.exclusive):
                baseline = RANDOM
            judged = judge(match, episodes or PAIRED_EPISODES, baseline)
            samples = samples or (
                [] if agent.spec.agents or match.config.env.exclusive else played_inputs(match)
            )
        diagnosis = diagnose_agent(folder, agent)

    rival = "random play" if baseline == RANDOM else "the baseline"
    limits = [
        own | {"key": key, "source": source}
        for source, costs in (
            ("played", judged and judged.costs),
            ("estimated", estimate and estimate.limits),
        )
        for key, own in (costs or {}).items()
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        name=folder.absolute().name,
        agent=agent,
        at=at,
        headline=_headline(judged, estimate, rival, limits),
        judged=judged,
        estimate=estimate,
        rival=rival,
        baseline=baseline and _short_name(baseline),
        data=_short_name(data),
        worst=judged.pairs[:WORST_EPISODES] if judged else [],
        limits=limits,
        curves=_curves(folder),
        diagnosis=diagnosis,
        reliance=list(reliance(agent, samples).items())[:SHOWN_INPUTS] if samples else [],
        video=_video(folder, agent),
        summary=read_json(folder / "summary.json") or {},
        config=to_toml(without_secrets(agent.config.model_dump(exclude_none=True))),
        command=shlex.join(
            ["rollcast", "train", "--config", f"{folder.absolute().name}/config.toml", "--out", "again"]
        ),
    )
    with writing(path, ".html"):
        replace_file(path, page.encode())
    return path


def _headline(
    judged: Judged | None, estimate: Estimate | None, rival: str, limits: list[dict[str, Any]]
) -> dict[str, str]:
    """Its `text`, and its `mood`: good only if everything that was measured is."""
    verdicts = {rival: judged.verdict} if judged and judged.baseline else {}
    verdicts |= {"the logged episodes": estimate.verdict} if estimate else {}
    sentences = [_HEADLINES[verdict].format(other) for other, verdict in verdicts.items()]
    if estimate and estimate.verdict == "unclear":
        sentences[-1] = "The data cannot tell whether it is better"
    found = {*verdicts.values(), *(own["verdict"] for own in limits)}
    for verdict, text in (
        ("exceeded", "It exceeds its limit on {}"),
        ("unclear", "It may exceed its limit on {}"),
    ):
        if keys := [*{own["key"]: None for own in limits if own["verdict"] == verdict}]:
            sentences.insert(0 if verdict == "exceeded" else len(sentences), text.format(" and ".join(keys)))
            break
    else:
        sentences += ["It keeps its limits"] * bool(limits)
    mood = (
        "bad"
        if found & {"worse", "exceeded"}
        else "unclear"
        if "unclear" in found or not verdicts
        else "good"
    )
    return {"text": ". ".join(sentences or ["Not compared with anything"]) + ".", "mood": mood}


def _shown(value: Any) -> Any:
    """Everything that the page shows passes here, so no secret or control character can enter it."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    return printable(value) if type(value) is str else value


def _short_name(source: Any) -> str:
    """The report may be sent on, so it leaves out folders."""
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return str(getattr(source, "__name__", type(source).__name__))


class _Embedded(str):
    """A file's content, in which `_shown` need not look for secrets."""


def _embedded(content: bytes) -> str:
    return _Embedded(base64.b64encode(content).decode())


def _curves(folder: Path) -> str | None:
    rows = read_rows(folder / "progress.csv") if (folder / "progress.csv").is_file() else []
    losses = [
        key
        for key in ("imitation_loss", HELD_OUT_LOSS)
        if rows and HELD_OUT_LOSS in rows[-1] and key in rows[-1]
    ]
    try:
        figure = plot(folder, keys=losses or None) if rows else None
    except UsageError:
        return None
    if figure is None:
        return None
    figure.set_size_inches(5.4, 0.5 + 2.1 * len(figure.axes))
    figure.savefig(image := io.BytesIO(), format="png", dpi=220)
    return _embedded(image.getvalue())


def _video(folder: Path, agent: Agent) -> dict[str, Any] | None:
    """The latest one that is of no later policy."""
    videos = {int(file.stem[5:]): file for file in folder.glob(f"videos/step-{'[0-9]' * 12}.mp4")}
    steps = max((own for own in videos if own <= agent.steps), default=None)
    if steps is None or videos[steps].stat().st_size > MOST_VIDEO_BYTES:
        return None
    return {"steps": steps, "content": _embedded(videos[steps].read_bytes())}
