"""The layers. Each is also a name of `keras_caps` itself."""

from keras_caps.layers.add_capsules import AddCapsules
from keras_caps.layers.agglomerative_routing import AgglomerativeRouting
from keras_caps.layers.capsule_activation import CapsuleActivation
from keras_caps.layers.capsule_dropout import CapsuleDropout
from keras_caps.layers.capsule_head import CapsuleHead
from keras_caps.layers.capsule_normalization import CapsuleNormalization
from keras_caps.layers.capsule_pose import CapsulePose
from keras_caps.layers.capsules_from_vectors import CapsulesFromVectors
from keras_caps.layers.class_capsule import ClassCapsule
from keras_caps.layers.concatenate_capsules import ConcatenateCapsules
from keras_caps.layers.conv_capsule import ConvCapsule1D, ConvCapsule2D, ConvCapsule3D
from keras_caps.layers.crop_capsules import CropCapsules
from keras_caps.layers.dynamic_routing import DynamicRouting
from keras_caps.layers.em_routing import EMRouting
from keras_caps.layers.flatten_capsules import FlattenCapsules
from keras_caps.layers.interest_routing import InterestRouting
from keras_caps.layers.inverted_attention_routing import InvertedAttentionRouting
from keras_caps.layers.label_aware_attention import LabelAwareAttention
from keras_caps.layers.linear_transform import LinearTransform
from keras_caps.layers.matrix_transform import MatrixTransform
from keras_caps.layers.primary_capsule import PrimaryCapsule
from keras_caps.layers.primary_conv_capsule import (
    PrimaryConvCapsule1D,
    PrimaryConvCapsule2D,
    PrimaryConvCapsule3D,
)
from keras_caps.layers.registry import ROUTINGS
from keras_caps.layers.residual_transform import ResidualTransform
from keras_caps.layers.routing import Routing
from keras_caps.layers.select_capsule import SelectCapsule
from keras_caps.layers.self_attention_routing import SelfAttentionRouting
from keras_caps.layers.self_routing import SelfRouting
from keras_caps.layers.spectral_capsule import SpectralCapsule
from keras_caps.layers.spread_margin import SpreadMargin
from keras_caps.layers.upsample_capsules import UpsampleCapsules
from keras_caps.layers.variational_routing import VariationalRouting

__all__ = [
    "ROUTINGS",
    "AddCapsules",
    "AgglomerativeRouting",
    "CapsuleActivation",
    "CapsuleDropout",
    "CapsuleHead",
    "CapsuleNormalization",
    "CapsulePose",
    "CapsulesFromVectors",
    "ClassCapsule",
    "ConcatenateCapsules",
    "ConvCapsule1D",
    "ConvCapsule2D",
    "ConvCapsule3D",
    "CropCapsules",
    "DynamicRouting",
    "EMRouting",
    "FlattenCapsules",
    "InterestRouting",
    "InvertedAttentionRouting",
    "LabelAwareAttention",
    "LinearTransform",
    "MatrixTransform",
    "PrimaryCapsule",
    "PrimaryConvCapsule1D",
    "PrimaryConvCapsule2D",
    "PrimaryConvCapsule3D",
    "ResidualTransform",
    "Routing",
    "SelectCapsule",
    "SelfAttentionRouting",
    "SelfRouting",
    "SpectralCapsule",
    "SpreadMargin",
    "UpsampleCapsules",
    "VariationalRouting",
]
