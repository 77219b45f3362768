"""What quantizations of one source share if they differ only in their FP8 share."""

from typing import Any


class Measurements:
    """The results of the passes before a quantization. The first to need one fills it in."""

    def __init__(self) -> None:
        self.calibration: tuple[list[list[int]], dict[str, Any] | None] | None = None  # tokens and provenance
        self.sensitivity: dict[str, float] | None = None  # each group's KL
