"""The fused path of interest routing, from first logits of zero."""

from keras_caps.ops.routings.dynamic_kernel import DynamicKernels


class InterestKernels(DynamicKernels):
    detaches = True
    kl_weight = 1.0

    @property
    def sweeps(self) -> int:
        return self.algorithm.iterations + 1
