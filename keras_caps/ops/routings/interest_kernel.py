"""The kernel of interest routing, for first logits of zero."""

from keras_caps.ops.routings.dynamic_kernel import DynamicKernels


class InterestKernels(DynamicKernels):
    kl_weight = 1.0

    @property
    def first_differentiated(self) -> int:
        return self.sweeps - 1
