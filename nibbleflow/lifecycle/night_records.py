"""Keeps the record of a model's nights in the store, and of their answers those that are still needed."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from posixpath import relpath

from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.nights import Night, trend_page
from nibbleflow.registry.catalog import latest_report
from nibbleflow.registry.gc import DAY_SECONDS
from nibbleflow.registry.registry import NIGHT_ANSWERS, NIGHTS, PARALLEL_READS, Registry, trend_name

NIGHTS_IN_TREND = 366


def read_nights(registry: Registry, name: str) -> dict[str, Night | None]:
    """Read a model's nights by their keys, oldest first. A record that cannot be read is None."""
    documents = registry.documents(name, NIGHTS)
    keys = documents.timeline()
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        nights = pool.map(partial(documents.read_if_intact, record_type=Night), keys)
        return dict(zip(keys, nights, strict=True))


def possible_baselines(nights: Mapping[str, Night | None]) -> dict[str, Night]:
    """Choose, for each alias and set of conditions, the last good night and the first since an acceptance."""
    series = defaultdict[tuple[str, str | None], list[str]](list)
    for key, night in nights.items():
        if night and night.was_evaluated and night.outcome != "regression":
            keys = series[night.alias, night.conditions]
            if night.outcome == "accepted":
                keys.clear()
            keys.append(key)
    ends = {key for keys in series.values() for key in (keys[0], keys[-1])}
    return {key: night for key, night in nights.items() if night and key in ends}


def store_night(registry: Registry, night: Night, answers: Evaluation | None) -> Night:
    """Write the night and the trend page, and return the night with that page's address."""
    key = f"{night.time:%Y%m%dT%H%M%S%fZ}"
    documents = registry.documents(night.name, NIGHTS)
    trend = trend_name(night.alias)
    if answers:
        registry.documents(night.name, NIGHT_ANSWERS).write(key, answers)
    night = night.model_copy(update={"trend_url": documents.url(f"{trend}.html")})
    documents.write(key, night)
    nights = [
        other for other in read_nights(registry, night.name).values() if other and other.alias == night.alias
    ]
    nights = nights[-NIGHTS_IN_TREND:]
    reports = {}
    for version in {other.version for other in nights if other.version}:
        if report := latest_report(registry, night.name, version):
            reports[version] = relpath(report, documents.root)  # so that it holds wherever the store is read
    documents.write_page(trend, trend_page(night.name, nights, reports))
    return night


def trim_answers(registry: Registry, name: str, keep_days: float, dry_run: bool) -> list[int]:
    """Remove the answers of old nights that can be no baseline, and return their sizes.

    Answers whose night cannot be read, or is not recorded yet, stay.
    """
    answers = registry.documents(name, NIGHT_ANSWERS)
    files = registry.storage.files(answers.root)
    nights = read_nights(registry, name)
    needed = possible_baselines(nights)
    recent_since = time.time() - keep_days * DAY_SECONDS
    sizes = []
    for key, night in nights.items():
        file = files.get(f"{key}.json")
        if file and night and key not in needed and night.time.timestamp() < recent_since:
            sizes.append(file.size)
            if not dry_run:
                answers.delete(key)
    return sizes
