"""Options and statistics for benchmarks that compare paired runs of two methods."""

import math
import zlib
from pathlib import Path

import click
import numpy as np
from numpy.typing import ArrayLike

directory_argument = click.argument(
    "directory", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
half_option = click.option("--half", type=click.Choice(["tuning", "held-out"]), default="held-out")


def derive_seed(task_name: str, run: int) -> int:
    return zlib.crc32(f"{task_name}/{run}".encode()) >> 1


def compute_standard_error(values: ArrayLike) -> float:
    return float(np.std(values, ddof=1) / np.sqrt(np.size(values)))


def estimate_ratio(values: ArrayLike, baseline_values: ArrayLike) -> tuple[float, float]:
    """Return the ratio of the means of paired values, and its standard error."""
    baseline_mean = float(np.mean(baseline_values))
    ratio = float(np.mean(values)) / baseline_mean
    residuals = np.asarray(values) - ratio * np.asarray(baseline_values)
    return ratio, compute_standard_error(residuals) / baseline_mean


def report_ratio(
    label: str, values: ArrayLike, baseline_values: ArrayLike, max_ratio: float = math.inf
) -> list[str]:
    """Print a table row. Return a description of the miss if the ratio is above `max_ratio`."""
    ratio, error = estimate_ratio(values, baseline_values)
    click.echo(
        f"| {label} | {np.mean(values):.4f} | {np.mean(baseline_values):.4f} "
        f"| {ratio:.2f} ± {error:.2f} | {max_ratio if max_ratio < math.inf else ''} |"
    )
    return [] if ratio <= max_ratio else [f"{label}: {ratio:.2f} > {max_ratio}"]
