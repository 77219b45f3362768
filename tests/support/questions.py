"""Question files, and GSM8K as the hub lays it out."""

import json

import pyarrow
import pyarrow.parquet


def sums(first, count):
    """Return `count` rows that ask `n + 1?`, for n from `first`."""
    return [
        {"question": f"{n} + 1?", "answer": f"It is {n + 1}.\n#### {n + 1}"}
        for n in range(first, first + count)
    ]


def write_jsonl(path, rows):
    """Write rows as JSON lines, and return the path."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def publish_questions(hub, repo, folder, **splits):
    """Publish each split's rows on the fake hub, as Parquet files."""
    for split, rows in splits.items():
        (folder / "main").mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(rows), folder / f"main/{split}-00000-of-00001.parquet"
        )
    hub.publish(f"datasets/{repo}", folder)
