"""Prometheus metrics, under SGLang's names."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nibbleflow.engine.messages import LoadReport
from nibbleflow.engine.server.generation import Generation

BUCKET_SECONDS = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 4, 6, 8)]
THROUGHPUT_SECONDS = 5
COUNTERS = {
    "num_requests": "Generations that have ended.",
    "prompt_tokens": "Their prompts' tokens.",
    "cached_tokens": "Those of them that came from the prefix cache.",
    "generation_tokens": "Tokens generated.",
}


class Histogram:
    """A histogram that can count one value many times in one call.

    prometheus_client's takes one value at a time, and a step brings one value for thousands of tokens.
    """

    def __init__(self, description: str) -> None:
        self.description = description
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += count
        self.total += seconds * count


class Metrics(Collector):
    """The server's counters, gauges and latency histograms."""

    def __init__(self) -> None:
        self.load = LoadReport()
        self.model_name = ""
        self.reload_seconds = 0.0
        self._reload_began_at = 0.0
        self._totals = Counter[str]()
        self._recent_steps = deque[tuple[float, int]]()  # the time and the tokens of each recent step
        self._time_to_first_token = Histogram("From a request's arrival to its first token.")
        self._inter_token_latency = Histogram("From one token of a request to its next.")
        self._e2e_latency = Histogram("From a request's arrival to its end.")

    def set_load(self, load: LoadReport) -> None:
        """Take the worker's latest report."""
        if load.reload_id != self.load.reload_id:
            self._reload_began_at = time.perf_counter()
        self.load = load

    @property
    def reload_state(self) -> dict[str, Any] | None:
        """What the reload that is under way is doing, if there is one."""
        if self.load.reload_id is None:
            return None
        return {
            "phase": self.load.reload_phase,
            "seconds": round(time.perf_counter() - self._reload_began_at, 3),
            "holds_new_requests": self.load.holds_new_requests,
        }

    def count_step(self, generations: Sequence[Generation]) -> None:
        """Count one new token for each of the generations, which may repeat."""
        now = time.perf_counter()
        last_token_times = Counter[float]()
        for generation in generations:
            last_token_times[generation.last_token_at] += 1
            if not generation.last_token_at:
                self._time_to_first_token.observe(now - generation.arrived_at)
            generation.last_token_at = now
        for last_token_at, count in last_token_times.items():
            if last_token_at:
                self._inter_token_latency.observe(now - last_token_at, count)
        self._totals["generation_tokens"] += len(generations)
        self._recent_steps.append((now, len(generations)))
        self._forget_old_steps()

    def count_end(self, generation: Generation) -> None:
        """Count a generation that has ended, for any reason."""
        self._e2e_latency.observe(time.perf_counter() - generation.arrived_at)
        self._totals.update(
            num_requests=1,
            prompt_tokens=len(generation.request.prompt),
            cached_tokens=generation.cached_tokens,
        )

    @property
    def throughput(self) -> float:
        """Generated tokens per second, over the last THROUGHPUT_SECONDS."""
        self._forget_old_steps()
        return sum(tokens for _, tokens in self._recent_steps) / THROUGHPUT_SECONDS

    def collect(self) -> Iterator[Metric]:
        """Yield every metric. Prometheus calls this at each scrape."""
        totals = self._totals
        labels = ["model_name"]
        label_values = [self.model_name]
        for name, description in COUNTERS.items():
            counter = CounterMetricFamily(f"sglang:{name}", description, labels=labels)
            counter.add_metric(label_values, totals[name])
            yield counter
        hit_rate = totals["cached_tokens"] / (totals["prompt_tokens"] or 1)
        reload_age = (self.reload_state or {}).get("seconds", 0)
        for name, value, description in (
            ("num_running_reqs", self.load.running, "Generations in the batch."),
            ("num_queue_reqs", self.load.waiting, "Generations that wait."),
            ("token_usage", self.load.cache_usage, "The share of the KV cache that they hold."),
            ("cache_hit_rate", hit_rate, "Cached over prompt tokens, since the start."),
            ("gen_throughput", self.throughput, f"Tokens/s over the last {THROUGHPUT_SECONDS} s."),
            ("weight_load_duration_seconds", self.reload_seconds, "The last reload's."),
            ("reload_in_progress", self.load.reload_id is not None, "Whether a reload is under way."),
            ("reload_elapsed_seconds", reload_age, "For how long it has been."),
            ("reload_holds_new_requests", self.load.holds_new_requests, "Whether new requests wait for it."),
            ("paused", self.load.paused, "Whether generation is paused."),
        ):
            gauge = GaugeMetricFamily(f"sglang:{name}", description, labels=labels)
            gauge.add_metric(label_values, value)
            yield gauge
        for name, latency in (
            ("time_to_first_token", self._time_to_first_token),
            ("inter_token_latency", self._inter_token_latency),
            ("e2e_request_latency", self._e2e_latency),
        ):
            histogram = HistogramMetricFamily(f"sglang:{name}_seconds", latency.description, labels=labels)
            buckets = zip([*map(str, BUCKET_SECONDS), "+Inf"], accumulate(latency.counts), strict=True)
            histogram.add_metric(label_values, list(buckets), latency.total)
            yield histogram

    def _forget_old_steps(self) -> None:
        while self._recent_steps and self._recent_steps[0][0] < time.perf_counter() - THROUGHPUT_SECONDS:
            self._recent_steps.popleft()
