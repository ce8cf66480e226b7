"""The `mimic4_phenotyping` dataset."""

from tfds_builders.icu.benchmarks import BENCHMARKS
from tfds_builders.icu.builder import IcuBuilder


class Mimic4Phenotyping(IcuBuilder):
    """Reads `source` or TFDS's `manual_dir`: raw tables, or the benchmark's output."""

    BENCHMARK = BENCHMARKS["mimic4_phenotyping"]
    DEFAULT_BUILDER_CONFIG_NAME = BENCHMARK.database.default_config
