from .distributed import Launch as Launch
from .errors import InputError as InputError
from .errors import Interrupted as Interrupted
from .errors import TrainingError as TrainingError
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.score import score as score
from .inference.exported import ExportedPredictor as ExportedPredictor
from .inference.predictor import Predictor as Predictor
from .inference.predictor import load as load
from .training.api import train as train

__version__: str
