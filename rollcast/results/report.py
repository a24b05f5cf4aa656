"""`rollcast report`: one HTML file on a trained policy, which needs no network and runs no script."""

import base64
import io
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rollcast.agent import Agent
from rollcast.estimates.estimate import Estimate
from rollcast.loading import load
from rollcast.outputs import require_replaceable, writing
from rollcast.results.comparison import read_log, read_summary
from rollcast.results.diagnosis import diagnose_agent
from rollcast.results.evaluation import Match, settings_for
from rollcast.results.importance import permutation_importance, played_inputs
from rollcast.results.judging import (
    PAIRED_EPISODES,
    WORST_EPISODES,
    ComparedScores,
    compared_scores,
    estimator_for,
)
from rollcast.results.players import RANDOM
from rollcast.results.plots import plot
from rollcast_config.settings import to_toml
from rollcast_policy.acting import Inputs
from rollcast_proto.errors import UsageError, missing_extra, printable
from rollcast_proto.secrets import without_secrets
from rollcast_runtime.csv_files import HELD_OUT_LOSS
from rollcast_runtime.files import replace_file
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
    """Write a self-contained HTML report on a policy, as `rollcast report` does.

    The page needs no network and runs no script. It embeds the run's latest video if that is at most 20 MB.

    Args:
        run: A run's folder or a policy file.
        out: The file to write. The default is `report.html` in the run's folder, or beside a policy file.
        at: Which of the run's policies to use: `"last"`, `"best"` or a number of steps.
        baseline: A controller to compare with, as for `evaluate`. Without `data`, the default is random play.
        data: A dataset or a DataFrame of logged episodes, from which the return is also estimated.
        env: An env to use instead of the run's: an id, `file.py:factory`, or a callable.
        episodes: The number of episodes to roll out. The default is 100.
        seed: The seed from which the episodes' seeds are derived. The default is the run's.
        sample: Sample actions instead of acting greedily.
        config: Settings that override the run's, as for `evaluate`.
        trust: Allow the run to load code that you have not named yourself.

    Returns:
        The report's path.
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
        estimate, scores, samples = None, None, list[Inputs]()
        if data is not None:
            estimator = estimator_for(agent, data, of_data, seed)
            estimate = estimator(agent, sample)
            samples = [shown for _, shown, _ in estimator.decisions(agent)]
        # An exclusive env may be a real machine, which nobody expects a report to move.
        has_env = agent.config.env.id and not agent.config.env.exclusive
        if has_env or baseline is not None or of_env.keys() - {"limits"}:
            match = Match(agent, seed, sample, of_env)
            may_probe = not (agent.spec.agents or match.config.env.exclusive)
            if baseline is None and data is None and may_probe:
                baseline = RANDOM
            scores = compared_scores(match, episodes or PAIRED_EPISODES, baseline)
            if may_probe and not samples:
                samples = played_inputs(match)
        diagnosis = diagnose_agent(folder, agent)

    rival = "random play" if baseline == RANDOM else "the baseline"
    costs = {"played": scores.costs if scores else {}, "estimated": estimate.limits if estimate else {}}
    limits = [own | {"key": key, "source": source} for source in costs for key, own in costs[source].items()]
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
        headline=_headline(scores, estimate, rival, limits),
        scores=scores,
        estimate=estimate,
        rival=rival,
        baseline=baseline and _short_name(baseline),
        data=_short_name(data),
        worst=scores.pairs[:WORST_EPISODES] if scores else [],
        limits=limits,
        curves=_curves(folder),
        diagnosis=diagnosis,
        importance=list(permutation_importance(agent, samples).items())[:SHOWN_INPUTS] if samples else [],
        video=_video(folder, agent),
        summary=read_summary(folder),
        config=to_toml(without_secrets(agent.config.model_dump(exclude_none=True))),
        command=f"rollcast train --config {shlex.quote(f'{folder.absolute().name}/config.toml')} --out again",
    )
    with writing(path, ".html"):
        replace_file(path, page.encode())
    return path


def _headline(
    scores: ComparedScores | None, estimate: Estimate | None, rival: str, limits: list[dict[str, Any]]
) -> dict[str, str]:
    """The headline's `text`, and its `mood`, which is good only if every verdict is."""
    verdicts = {rival: scores.verdict} if scores and scores.baseline else {}
    verdicts |= {"the logged episodes": estimate.verdict} if estimate else {}
    sentences = [_HEADLINES[verdict].format(other) for other, verdict in verdicts.items()]
    if estimate and estimate.verdict == "unclear":
        sentences[-1] = "The data cannot tell whether it is better"
    found = {*verdicts.values(), *(own["verdict"] for own in limits)}
    exceeded, unclear = (
        dict.fromkeys(own["key"] for own in limits if own["verdict"] == verdict)
        for verdict in ("exceeded", "unclear")
    )
    if exceeded:
        sentences.insert(0, f"It exceeds its limit on {' and '.join(exceeded)}")
    elif unclear:
        sentences.append(f"It may exceed its limit on {' and '.join(unclear)}")
    elif limits:
        sentences.append("It keeps its limits")
    mood = "unclear" if "unclear" in found or not verdicts else "good"
    mood = "bad" if found & {"worse", "exceeded"} else mood
    return {"text": ". ".join(sentences or ["Not compared with anything"]) + ".", "mood": mood}


def _shown(value: Any) -> Any:
    """Everything that the page shows passes here, so no secret or control character can enter it."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    return printable(value) if type(value) is str else value


def _short_name(source: Any) -> str:
    """A source's name without its folders, since the report may be shared."""
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return str(getattr(source, "__name__", type(source).__name__))


class _Embedded(str):
    """A file's content, in which `_shown` need not look for secrets."""


def _embedded(content: bytes) -> str:
    return _Embedded(base64.b64encode(content).decode())


def _curves(folder: Path) -> str | None:
    if not (rows := read_log(folder)):
        return None
    losses = [key for key in ("imitation_loss", HELD_OUT_LOSS) if key in rows[-1]]
    try:
        figure = plot(folder, keys=losses if HELD_OUT_LOSS in losses else None)
    except UsageError:
        return None
    figure.set_size_inches(5.4, 0.5 + 2.1 * len(figure.axes))
    figure.savefig(image := io.BytesIO(), format="png", dpi=220)
    return _embedded(image.getvalue())


def _video(folder: Path, agent: Agent) -> dict[str, Any] | None:
    """The run's latest video up to the policy's step count, unless it is too large."""
    videos = {int(file.stem[5:]): file for file in folder.glob(f"videos/step-{'[0-9]' * 12}.mp4")}
    steps = max((own for own in videos if own <= agent.steps), default=None)
    if steps is None or videos[steps].stat().st_size > MOST_VIDEO_BYTES:
        return None
    return {"steps": steps, "content": _embedded(videos[steps].read_bytes())}
