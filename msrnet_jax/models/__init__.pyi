from .atdmnet.agent_attention import AgentAttention as AgentAttention
from .atdmnet.config import ATDMNetConfig as ATDMNetConfig
from .atdmnet.network import GFM as GFM
from .atdmnet.network import ATDMNet as ATDMNet
from .atdmnet.network import ATDMNetOptions as ATDMNetOptions
from .atdmnet.network import DecoderLevel as DecoderLevel
from .atdmnet.topk_attention import TopKAttention as TopKAttention
from .family import ModelConfig as ModelConfig
from .layers import Conv as Conv
from .layers import ConvNorm as ConvNorm
from .msrnet.absiu import ABSIU as ABSIU
from .msrnet.aspp import ASPP as ASPP
from .msrnet.config import MSRNetConfig as MSRNetConfig
from .msrnet.mgfu import MGFU as MGFU
from .msrnet.network import MSRNet as MSRNet
from .scout.config import ScoutConfig as ScoutConfig
from .scout.network import Scout as Scout
from .scout.network import UpsamplingStage as UpsamplingStage
from .segmentation import Outputs as Outputs
from .segmentation import SegmentationModel as SegmentationModel
from .segmentation import normalise as normalise

FAMILIES: tuple[str, ...]
DEFAULT_PRESET: str
DEMO_PRESET: str
