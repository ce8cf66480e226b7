"""Judges each claim of the paper by a rule that is fixed before any run."""

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.report import bootstrap, scores
from keras_caps.experiments.clinical.study.analysis import UNTESTED, Analysis
from keras_caps.experiments.clinical.study.hard_cases import COMBINATIONS, TENTH
from keras_caps.experiments.clinical.study.pose_analysis import LEVEL

HELD, FAILED, UNCLEAR = "held", "did not hold", "cannot be told apart"
_EARLY_EPOCHS = 3
_NOT_RUN = UNTESTED, "The study lacks the runs or the data for it."
_RIVALS = {
    "em": "Spectral capsules score higher than EM capsules",
    "gru": "Spectral capsules score higher than a deep GRU",
    "no-skip": "The skip connection helps",
    "spread": "Cross-entropy does better than the spread loss",
}
_HARD_CASES = {
    COMBINATIONS: "Capsules are ahead on combinations of labels that training lacked",
    TENTH: "Capsules are ahead with a tenth of the data",
}


def judge(advantage: np.ndarray, measure: str) -> tuple[str, str]:
    """A claim holds if the whole interval of its `advantage` is above 0."""
    return _judged(measure, **bootstrap.interval(advantage))


def _judged(measure: str, value: float, low: float, high: float) -> tuple[str, str]:
    if np.isnan(low):
        return UNTESTED, f"{measure}: undefined."
    verdict = HELD if low > 0 else FAILED if high < 0 else UNCLEAR
    return verdict, f"{measure}: {value:+.4f} ({low:+.4f} to {high:+.4f})."


def verdicts(
    analysis: Analysis, pose_shares: pd.DataFrame, hard_scores: pd.DataFrame
) -> pd.DataFrame:
    found = {
        "Spectral capsules converge faster than EM capsules": _convergence(analysis),
        "Spectral capsules stand higher learning rates": _robustness(analysis),
        **{claim: _higher_score(analysis, arm) for arm, claim in _RIVALS.items()},
        "Poses track hand-made clinical features": _poses(pose_shares),
    }
    for case, rows_of_case in hard_scores.groupby("case", sort=False):
        found[_HARD_CASES[str(case)]] = _ahead_of_all(rows_of_case)
    rows = [(claim, *outcome) for claim, outcome in found.items()]
    return pd.DataFrame(rows, columns=["claim", "verdict", "evidence"])


def _convergence(analysis: Analysis) -> tuple[str, str]:
    if "em" not in analysis.trained:
        return _NOT_RUN
    longest = max(len(run.scores) for run in analysis.trained["spectral"])
    epochs = min(_EARLY_EPOCHS, longest)
    return judge(
        analysis.early_loss("em", epochs) - analysis.early_loss("spectral", epochs),
        f"Mean test loss over epochs 1 to {epochs}, EM less spectral",
    )


def _robustness(analysis: Analysis) -> tuple[str, str]:
    loss = analysis.swept_loss
    rates = sorted(rate for arm, rate in loss if arm == "em")
    if len(rates) < 2:
        return _NOT_RUN

    def rise(arm: str) -> np.ndarray:
        higher = np.mean([loss[arm, rate] for rate in rates[1:]], axis=0)
        return higher - loss[arm, rates[0]]

    return judge(
        rise("em") - rise("spectral"),
        f"Mean rise in validation loss from rate {rates[0]:g} to the higher rates, "
        "EM less spectral",
    )


def _higher_score(analysis: Analysis, rival: str) -> tuple[str, str]:
    if rival not in analysis.final:
        return _NOT_RUN
    lead = analysis.final["spectral"] - analysis.final[rival]
    micro_auroc = analysis.targets.index(scores.MICRO), scores.METRICS.index("auroc")
    return judge(lead[micro_auroc], f"Test micro AUROC, spectral less {rival}")


def _ahead_of_all(table: pd.DataFrame) -> tuple[str, str]:
    """Judged by the baseline whose interval is the worst for capsules."""
    rivals = table[
        (table["target"] == scores.MACRO)
        & (table["metric"] == "auroc")
        & (table["model"] != "spectral")
    ]
    end = "lead_high" if (rivals["lead_high"] < 0).any() else "lead_low"
    worst = rivals.sort_values(end).iloc[0]
    measure = f"Test macro AUROC, spectral less {worst['model']}"
    return _judged(measure, *worst[["lead", "lead_low", "lead_high"]])


def _poses(pose_shares: pd.DataFrame) -> tuple[str, str]:
    """Held if every seed's share is above 5% and above every shuffled share."""
    shares = dict(list(pose_shares.groupby("condition")["share"]))
    if len(shares) < 3:
        return _NOT_RUN
    trained, untrained, shuffled = (
        shares[condition] for condition in ("trained", "untrained", "shuffled")
    )
    evidence = (
        f"Significant correlations: {trained.mean():.1%} trained, "
        f"{shuffled.mean():.1%} with patients shuffled, "
        f"{untrained.mean():.1%} untrained."
    )
    if trained.min() <= max(shuffled.max(), LEVEL):
        return UNCLEAR, evidence
    return HELD, evidence
