"""What `transform` returns."""

from __future__ import annotations

import dataclasses

from ..text import one_line, warn_about


@dataclasses.dataclass
class FileResult:
    """What a transform did with one input file.

    Attributes:
        path: The file's path under the input. Its output has this path, with `.out` added.
        rows: The number of its records, including the rejected ones.
        rejected: The number of its records that are in its `.rejects` file.
        releases: The releases that scored its rows. There are several if the deployment changed meanwhile.
        skipped: Whether an earlier run had finished it. The numbers are then those of that run.
        warnings: What was guessed or left out while it was read. These are logged too.
    """

    path: str
    rows: int
    rejected: int
    releases: list[str]
    skipped: bool = False
    warnings: list[str] = dataclasses.field(default_factory=list)


def log_warnings(result: FileResult) -> None:
    """An engine's driver calls this, since nobody sees the logs of its tasks."""
    for message in result.warnings:
        warn_about(result.path, message)


@dataclasses.dataclass
class Summary:
    """The result of `transform`. Printing it gives the report that the command prints.

    Attributes:
        files: The result of each input file, in the order of their paths.
        seconds: How long the run took.
    """

    files: list[FileResult]
    seconds: float

    @property
    def rows(self) -> int:
        """The number of records that this run scored or rejected. Files that it skipped do not count."""
        return sum(file.rows for file in self.files if not file.skipped)

    @property
    def rejected(self) -> int:
        """The number of rejected records in all files, including those that an earlier run had finished."""
        return sum(file.rejected for file in self.files)

    def __str__(self) -> str:
        skipped = sum(file.skipped for file in self.files)
        lines = [
            f"Scored {self.rows:,} rows in {len(self.files) - skipped:,} files in {self.seconds:.1f} s "
            f"({self.rows / self.seconds:,.0f} rows/s). {skipped:,} files were done already."
        ]
        by_release: dict[str, list[str]] = {}
        for file in self.files:
            by_release.setdefault(" and ".join(file.releases), []).append(file.path)
            if file.rejected:
                lines.append(f"{file.rejected:,} rejected records are in {file.path}.rejects")
        for release, paths in by_release.items():
            lines.append(f"Release {release} scored {', '.join(paths) if len(by_release) > 1 else 'every file'}.")
        return "\n".join(map(one_line, lines))
