"""What a reader must know before trusting the numbers, and what to try next."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.errors import quoted
from lightning_freq.report.page import Finding
from lightning_freq.results.folders import command_of, stored_settings
from lightning_freq.results.keys import ATTACK, THREAT
from lightning_freq.results.result import Result

SYNTHETIC = (
    "The data is the synthetic demo: generated images whose class is planted at radius 22 and, "
    "if they are large enough, at 82. These numbers test the tool, and say nothing of photographs."
)
UNFINISHED = "The run is not finished, so its numbers will change."
THOROUGH = "thorough"


def run_warnings(runs: Sequence[Result]) -> list[str]:
    """Each doubt once, after the names of the runs that it concerns."""
    members = [one for run in runs for one in run.seeds.values()]
    concerned = defaultdict(list)
    for run in members:
        own = [*run.info.warnings, *[UNFINISHED] * is_unfinished(run)]
        if run.info.skipped:
            own.append(f"{len(run.info.skipped):,} damaged images were left out.")
        for text in own:
            concerned[text].append(run.folder.path.name if run.folder else run.name)
    texts = [SYNTHETIC] if any(run.info.synthetic for run in members) else []
    if len(members) == 1:
        return texts + list(concerned)
    return texts + [f"{quoted(names, 3)}: {text}" for text, names in concerned.items()]


def is_unfinished(run: Result) -> bool:
    return run.folder is not None and run.folder.manifest.exists() and not run.folder.finished


def upper_bound(runs: Sequence[Result]) -> Iterator[Finding]:
    """Said of every attack that the thorough one has not repeated."""
    cheap = [(run, rows) for run in runs if len(rows := _cheap_attacks(run))]
    if not cheap:
        return
    run, rows = cheap[0]
    text = "Accuracy under these attacks is an upper bound: a stronger attack may fool more images."
    if command := _thorough_command(run, rows):
        which = f", as here for {run.name}" * (len(runs) > 1)
        text += f" Before you publish it, run the thorough attack{which}:"
    else:
        text += ' Before you publish it, repeat the call with the attack method "thorough".'
    yield Finding(text, "attacks", "upper bound", command)


def next_step(run: Result) -> Iterator[Finding]:
    """The one most useful thing that the run has not done."""
    if len(run.clean) == 1 and len(run.results) == 1:
        text = "Next, measure the model through other bands, such as lp4, lp8, hp4 and hp8."
    elif run.info.band != "full":
        text = (
            "Next, train with band=full and set the two runs side by side with "
            '"lightning-freq compare", to see what the other frequencies add.'
        )
    elif len(run.clean) > 1:
        text = (
            "A filtered image is also an unfamiliar one, so a fall does not show that a band is "
            "empty. Next, retrain on one band, with band=NAME, to see how much it holds."
        )
    else:
        return
    yield Finding(text, "", "next")


def _cheap_attacks(run: Result) -> pd.DataFrame:
    rows = run.results[run.results["family"] == ATTACK]
    is_thorough = (rows["attack"] == THOROUGH).groupby([rows[name] for name in THREAT])
    return rows[~is_thorough.transform("any").astype(bool)]


def _thorough_command(run: Result, rows: pd.DataFrame) -> str:
    """Empty for a model that came from Python, which no command can name."""
    if run.folder is None:
        return ""
    path, settings = run.folder.path.resolve(), stored_settings(run.folder)
    model, attack = settings.get("model", {}), settings.get("attack", {})
    if command_of(run.folder) == "train":
        rows = rows[rows["norm"] == rows["norm"].iloc[0]]
        budgets = [_typed_budget(eps) for eps in rows["eps"].unique()]
        words = [
            f"model.checkpoint={path}",
            f"attack.bands={','.join(rows['attack_band'].unique())}",
        ]
        words += [f"attack.eps={','.join(budgets)}", f"attack.limit={rows['images'].max()}"]
        for name, usual in (("norm", "linf"), ("placement", "filter_first")):
            if (values := ",".join(rows[name].unique())) != usual:
                words.append(f"attack.{name}={values}")
    elif model.get("name") or model.get("checkpoint"):
        words = ["-c", str(path / run.folder.config.name), f"out={path}-{THOROUGH}"]
        # The thorough attack chooses these itself, and refuses to be given them.
        words += [f"attack.{name}=null" for name in ("loss", "target") if attack.get(name)]
    else:
        return ""
    # A user's own code runs only if the command itself names it.
    if ".py:" in (name := str(model.get("name"))):
        words.append(f"model.name={name}")
    return shlex.join(["lightning-freq", "eval", *words, f"attack.method={THOROUGH}"])


def _typed_budget(eps: float) -> str:
    levels = round(255 * eps, 2)
    return f"{levels:g}/255" if levels / 255 == eps else str(float(eps))
