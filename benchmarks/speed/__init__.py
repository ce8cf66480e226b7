"""The parts of `benchmarks/routing.py`."""

import os

if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
    # The kernels ask llvmlite for the processor's features when they are imported.
    from llvmlite import binding

    _features = binding.get_host_cpu_features()
    _features.update({name: False for name in _features if name.startswith("avx512")})
    binding.get_host_cpu_features = lambda: _features
