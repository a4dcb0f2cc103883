"""RTWI's calibration, filter and weights. docs/method.md has the definitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rtwi_train.reliability import Stage, Stages, leap

K_WITHOUT_MINING = 32


@dataclass(frozen=True)
class Calibration:
    k: int
    eta_mining: float | None  # None when no calibration trace has a mining stage
    eta_reasoning: float

    @classmethod
    def fit(cls, traces: Sequence[Stages], alpha: float) -> "Calibration":
        two_stage = [(trace.mining, trace.reasoning) for trace in traces if trace.mining]
        k = _fit_k(two_stage) if two_stage else K_WITHOUT_MINING
        mining = [stage.reliability(k) for stage, _ in two_stage]
        reasoning = [trace.reasoning.reliability(k) for trace in traces]
        return cls(k, float(np.quantile(mining, alpha)) if mining else None, float(np.quantile(reasoning, alpha)))

    @property
    def mining_threshold(self) -> float:
        return self.eta_reasoning if self.eta_mining is None else self.eta_mining

    def keeps(self, trace: Stages) -> bool:
        if trace.mining and trace.mining.reliability(self.k) < self.mining_threshold:
            return False
        return trace.reasoning.reliability(self.k) >= self.eta_reasoning

    def log_weight(self, trace: Stages, tau: float) -> float:
        reasoning = trace.reasoning.reliability(self.k)
        if trace.mining:
            mining = trace.mining.reliability(self.k)
            gap, reliability = leap(mining, reasoning), mining + reasoning
        else:
            gap, reliability = leap(self.mining_threshold, self.eta_reasoning), 2 * reasoning
        return gap / ((abs(reliability) + 1e-6) * tau)


def _fit_k(traces: list[tuple[Stage, Stage]]) -> int:
    """The smallest of ten candidates that best separates the two stages."""
    lengths = [mining.length + reasoning.length for mining, reasoning in traces]
    low = max(1, int(0.1 * fmean(lengths)))
    high = max(min(int(0.4 * fmean(lengths)), min(lengths)), low + 1)
    candidates: list[int] = np.linspace(low, high, 10).astype(int).tolist()
    return max(candidates, key=lambda k: fmean(last.reliability(k) - first.reliability(k) for first, last in traces))
