from .backbones import compute_feature_pyramid as compute_feature_pyramid
from .module import load_module as load_module
