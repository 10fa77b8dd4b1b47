"""GAAEST's first stage: from a tissue to the network's inputs."""

from ._inputs import Features, GraphInputs
from ._modality import ModalityPreprocessor
from ._nodes import Nodes
from ._preprocessor import PREPROCESSOR_STAGE, Preprocessor
from ._settings import PreprocessingSettings, check_smoothing
