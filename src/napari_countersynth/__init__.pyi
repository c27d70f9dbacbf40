from .counterfactual.result import Counterfactual
from .counterfactual.subject import Subject
from .errors import InputError
from .imaging.reading import load
from .imaging.sample import load_sample
from .imaging.scan import Scan
from .models.bundle import Model, load_model
from .models.translator import Translator, load_translator
from .translation.result import Translation, translate
from .viewer.session import Session
from .viewer.translation_session import TranslationSession
from .viewer.translation_widget import explore_translation
from .viewer.widget import explore

__all__ = [
    "Counterfactual",
    "InputError",
    "Model",
    "Scan",
    "Session",
    "Subject",
    "Translation",
    "TranslationSession",
    "Translator",
    "explore",
    "explore_translation",
    "load",
    "load_model",
    "load_sample",
    "load_translator",
    "translate",
]
