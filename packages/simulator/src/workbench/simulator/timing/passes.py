"""Many passes of one phase, priced at a few of them while the cache grows."""

from collections import Counter
from itertools import pairwise

from workbench.core.result import CompileResult
from workbench.simulator.timing.kernel import Cost, Device
from workbench.simulator.timing.report import Span
from workbench.simulator.timing.residency import Absences
from workbench.simulator.timing.work import Describer, Work

_INTERVALS = 16


class Passes:
    """`count` passes, the first with `position` earlier tokens in the cache.

    Up to 17 are each priced. Of more, those between the `samples` are interpolated, so that the
    work does not grow with the count.
    """

    def __init__(
        self,
        result: CompileResult,
        phase: str,
        device: Device,
        absences: Absences,
        count: int = 1,
        position: int = 0,
    ) -> None:
        self.phase, self.count, self.kernels = phase, count, result.phase_kernels(phase)
        self._device, self._position = device, position
        self._tokens = next(each.tokens for each in result.phases if each.name == phase)
        works = list(map(Describer(result, phase).work, self.kernels, absences))
        numbers: dict[Work, int] = {}
        self._numbers = [numbers.setdefault(work, len(numbers)) for work in works]
        self._works, self._repeats = list(numbers), Counter(self._numbers)
        self._priced = {index: self._price(index) for index in self._sample()}
        self.samples = {index: self._summed(costs) for index, costs in self._priced.items()}

        totals = [Cost()] * len(self._works)
        for index, weight in _weights(list(self._priced)).items():
            pairs = zip(totals, self._priced[index], strict=True)
            totals = [total.plus(cost, weight) for total, cost in pairs]
        self.kernel_totals = [totals[number] for number in self._numbers]
        self.total = self._summed(totals)

    def position(self, index: int) -> int:
        return self._position + index * self._tokens

    def spans(self) -> list[Span]:
        """The first and last passes kernel by kernel, and those between as one."""
        ends = [self._span(index) for index in sorted({0, self.count - 1})]
        if self.count > 2:
            between = self.total.seconds - sum(span.seconds for span in ends)
            ends.insert(1, Span(self.phase, 1, self.count - 2, between))
        return ends

    def _span(self, index: int) -> Span:
        costs, pairs = self._priced[index], zip(self.kernels, self._numbers, strict=True)
        kernels = tuple((kernel.name, costs[number]) for kernel, number in pairs)
        return Span(self.phase, index, 1, self.samples[index].seconds, kernels)

    def _sample(self) -> list[int]:
        """Even steps while any store still grows, and the passes at which each one fills."""
        last = self.count - 1
        filling = {
            min(max((work.cache.limit - self._cached(work, 0)) // self._tokens + after, 0), last)
            for work in self._works
            if work.cache
            for after in (0, 1)
        }
        growing = max(filling, default=0)
        even = {growing * step // _INTERVALS for step in range(_INTERVALS + 1)}
        return sorted({last} | filling | even)

    def _cached(self, work: Work, index: int) -> int:
        """Counters are for a first chunk in prefill; a decode step sees its own token too."""
        own = work.cache.tokens if work.cache and self.phase != "decode" else 1
        return self.position(index) + own

    def _price(self, index: int) -> list[Cost]:
        return [self._device.cost(w.with_cache(self._cached(w, index))) for w in self._works]

    def _summed(self, costs: list[Cost]) -> Cost:
        total = Cost()
        for number, cost in enumerate(costs):
            total = total.plus(cost, self._repeats[number])
        return total


def _weights(samples: list[int]) -> dict[int, float]:
    """How many passes each sample stands for, when those between lie on a straight line."""
    weights = dict.fromkeys(samples, 1.0)
    for low, high in pairwise(samples):
        weights[low] += (high - low - 1) / 2
        weights[high] += (high - low - 1) / 2
    return weights
