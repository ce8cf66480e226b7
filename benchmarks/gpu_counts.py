"""Counts what a training step would cost an H100, on a machine with no GPU.

KERAS_BACKEND=jax python -m benchmarks.gpu_counts

XLA compiles each case for that card, on the portable path and with `einsum`. These are
the compiler's counts and no timings: they show where the portable path would lose. It
needs `ptxas` on the PATH, and JAX's CUDA plugin in JAX's own version:

pip install --no-deps jax-cuda13-pjrt jax-cuda13-plugin nvidia-cuda-nvcc nvidia-nvvm
"""

import os

os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}

import argparse
import functools
import math
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from benchmarks.speed import baselines
from benchmarks.speed.cases import make_case
from benchmarks.speed.names import CASES, OURS
from benchmarks.speed.steps import score
from keras_caps.backend import jax as backend

_H100 = """
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 7 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability: { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352000000000  device_memory_size: 84825604096
}
"""
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?(%\S+) = (.+?) ([\w-]+)\((.*?)\)", re.MULTILINE
)
_LAUNCHED = "fusion", "custom-call", "copy"
# Our counts may exceed those of `einsum` by this factor.
_TOLERANCE = 1.05


def _bytes(types: str) -> int:
    """Of all the arrays in text such as `(f32[64,10], s32[])`."""
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes)))
        for bits, sizes in re.findall(r"\b(?:[fsu](\d+)|pred)\[([\d,]*)\]", types)
    )


def counts(function: Callable, tensors: list, device: Any) -> tuple[int, float, float]:
    """The launches, the MB that they read and write, and the MB of temporaries."""
    place = jax.sharding.SingleDeviceSharding(device)
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in tensors]
    step = jax.jit(jax.grad(lambda tensors: score(function(*tensors))))
    compiled = step.lower(specs).compile({"xla_gpu_autotune_level": "0"})
    instructions = _INSTRUCTION.findall(compiled.as_text().partition("\nENTRY")[2])
    if any(kind == "while" for _, _, kind, _ in instructions):
        raise SystemExit("The step has a loop, whose launches cannot be counted.")
    sizes = {name: _bytes(types) for name, types, _, _ in instructions}
    traffic = [
        sum(sizes.get(x, 0) for x in {name, *re.findall(r"%[\w.-]+", operands)})
        for name, _, kind, operands in instructions
        if kind in _LAUNCHED
    ]
    held = compiled.memory_analysis().temp_size_in_bytes
    return len(traffic), sum(traffic) / 1e6, held / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    options = {"target_config": _H100, "topology": "1x1x1"}
    (device,) = topologies.get_topology_desc("h100", "cuda", **options).devices
    print("| Ours / einsum | Launches | MB moved | MB held |\n" + "|---" * 4 + "|")
    losers = []
    for name in names:
        case = make_case(name, 64)
        if "svd" in case.contenders:
            solve = baselines.by_squaring
            case.add("einsum", functools.partial(baselines.spectral, solve=solve))
        with mock.patch.object(backend, "on_accelerator", lambda *_: True):
            found = [
                counts(case.contenders[x], case.tensors, device)
                for x in (OURS, "einsum")
            ]
        pairs = list(zip(*found, strict=True))
        cells = (f"{ours:.0f} / {theirs:.0f}" for ours, theirs in pairs)
        print(f"| {CASES[name]} | {' | '.join(cells)} |", flush=True)
        if any(ours > _TOLERANCE * theirs for ours, theirs in pairs):
            losers.append(name)
    if losers:
        raise SystemExit(f"A count is above einsum's for: {' '.join(losers)}")


if __name__ == "__main__":
    main()
