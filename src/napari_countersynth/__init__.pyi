from .counterfactual.result import Counterfactual
from .counterfactual.subject import Subject
from .errors import InputError
from .imaging.reading import load
from .imaging.sample import load_sample
from .imaging.scan import Scan
from .models.bundle import Model, load_model
from .viewer.session import Session
from .viewer.widget import explore

__all__ = [
    "Counterfactual",
    "InputError",
    "Model",
    "Scan",
    "Session",
    "Subject",
    "explore",
    "load",
    "load_model",
    "load_sample",
]
