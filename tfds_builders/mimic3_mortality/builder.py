"""The `mimic3_mortality` dataset."""

from tfds_builders.icu.benchmarks import BENCHMARKS
from tfds_builders.icu.builder import IcuBuilder


class Mimic3Mortality(IcuBuilder):
    """Reads `source` or TFDS's `manual_dir`: raw tables, or the benchmark's output."""

    BENCHMARK = BENCHMARKS["mimic3_mortality"]
