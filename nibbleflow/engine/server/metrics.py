"""Prometheus metrics, under SGLang's names."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nibbleflow.engine.messages import LoadReport
from nibbleflow.engine.server.generation import Generation

BOUNDS = [round(step * 10.0**power, 3) for power in range(-3, 3) for step in (1, 2, 4, 6, 8)]  # seconds
THROUGHPUT_SECONDS = 5
TOTALS = {
    "num_requests": "Generations that have ended.",
    "prompt_tokens": "Their prompts' tokens.",
    "cached_tokens": "Those of them that came from the prefix cache.",
    "generation_tokens": "Tokens generated.",
}


class Histogram:
    """prometheus_client's takes one value at a time, and a step brings one value for thousands of tokens."""

    def __init__(self, description: str) -> None:
        self.description = description
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += times
        self.total += seconds * times


class Metrics(Collector):
    def __init__(self) -> None:
        self.load = LoadReport()
        self.model_name = ""
        self.reload_seconds = 0.0
        self._totals = Counter[str]()
        self._steps = deque[tuple[float, int]]()
        self._first = Histogram("From a request's arrival to its first token.")
        self._between = Histogram("From one token of a request to its next.")
        self._whole = Histogram("From a request's arrival to its end.")

    def count_step(self, generations: Sequence[Generation]) -> None:
        now = time.perf_counter()
        last_tokens = Counter(generation.last_token_at for generation in generations)
        for generation in generations:
            if not generation.last_token_at:
                self._first.observe(now - generation.started)
            generation.last_token_at = now
        for then in filter(None, last_tokens):
            self._between.observe(now - then, last_tokens[then])
        self._totals["generation_tokens"] += len(generations)
        self._steps.append((now, len(generations)))
        self._forget_old_steps()

    def count_end(self, generation: Generation) -> None:
        self._whole.observe(time.perf_counter() - generation.started)
        prompt = len(generation.params.prompt)
        cached = generation.cached_tokens
        self._totals.update(num_requests=1, prompt_tokens=prompt, cached_tokens=cached)

    @property
    def throughput(self) -> float:
        self._forget_old_steps()
        return sum(tokens for _, tokens in self._steps) / THROUGHPUT_SECONDS

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        labels = ["model_name"]
        values = [self.model_name]
        for name, description in TOTALS.items():
            counter = CounterMetricFamily(f"sglang:{name}", description, labels=labels)
            counter.add_metric(values, totals[name])
            yield counter
        hits = totals["cached_tokens"] / (totals["prompt_tokens"] or 1)
        for name, value, description in (
            ("num_running_reqs", self.load.running, "Generations in the batch."),
            ("num_queue_reqs", self.load.waiting, "Generations that wait."),
            ("token_usage", self.load.cache_usage, "The share of the KV cache that they hold."),
            ("cache_hit_rate", hits, "Cached over prompt tokens, since the start."),
            ("gen_throughput", self.throughput, f"Tokens/s over the last {THROUGHPUT_SECONDS} s."),
            ("weight_load_duration_seconds", self.reload_seconds, "The last reload's."),
        ):
            gauge = GaugeMetricFamily(f"sglang:{name}", description, labels=labels)
            gauge.add_metric(values, value)
            yield gauge
        for name, found in (
            ("time_to_first_token", self._first),
            ("inter_token_latency", self._between),
            ("e2e_request_latency", self._whole),
        ):
            histogram = HistogramMetricFamily(f"sglang:{name}_seconds", found.description, labels=labels)
            buckets = zip([*map(str, BOUNDS), "+Inf"], accumulate(found.counts), strict=True)
            histogram.add_metric(values, list(buckets), found.total)
            yield histogram

    def _forget_old_steps(self) -> None:
        while self._steps and self._steps[0][0] < time.perf_counter() - THROUGHPUT_SECONDS:
            self._steps.popleft()
