"""Writes the report and the summary of a release where --report and --summary ask for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nibbleflow.errors import NibbleflowError, UsageError

if TYPE_CHECKING:
    from nibbleflow.evaluate.results import Release


@dataclass(frozen=True)
class ReleaseFiles:
    """The files that a release is asked to write outside the store."""

    report: Path | None
    summary: Path | None

    def require_writable(self, inputs: list[Path]) -> None:
        """Refuse a path that cannot be written, or that would overwrite an input. Nothing is changed."""
        taken = {path.resolve() for path in inputs}
        for flag, path in (("--report", self.report), ("--summary", self.summary)):
            if path is None:
                continue
            if path.resolve() in taken:
                raise UsageError(f"{flag} would overwrite {path}, which this release also uses.")
            taken.add(path.resolve())
            is_new = not path.exists()
            try:
                path.open("a").close()
            except OSError as error:
                raise UsageError(f"{flag} cannot write to {path} ({error.strerror}).") from None
            if is_new:
                path.resolve().unlink()

    def write(self, release: "Release") -> None:
        """Write the files, whatever the verdict."""
        from nibbleflow.evaluate.markdown import summary_markdown
        from nibbleflow.registry.inputs import local_file

        try:
            if self.summary:
                self.summary.write_text(summary_markdown(release), encoding="utf-8")
            if self.report:
                with local_file(release.report_url) as page:
                    self.report.write_bytes(page.read_bytes())
        except (NibbleflowError, OSError) as error:
            state = "promoted" if release.promoted else "stored"
            error.add_note(f"The candidate itself was judged and {state}. See {release.report_url}")
            raise
