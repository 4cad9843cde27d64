"""Fake models. Each is a function from a sentence to one hypothesis, or to a list of them, best first."""

import functools
import re

from reference.config import Hypothesis, SearchConfig
from reference.text.pipeline import Pipeline
from torch_impl import Translator
from torch_impl.corpus.vocabulary import train_tokenizer


@functools.cache
def get_tokenizer():
    return train_tokenizer(["猫が好きです。", "我喜欢猫。"] * 3, 300)


@functools.cache
def load_bundled_translator():
    return Translator.load()


class FakeTranslator:
    """The pipeline around `model`. It records the model's `inputs`, and the number of batched searches."""

    def __init__(self, model, langs=("ja", "zh")):
        self.model = model
        self.inputs = []
        self.search_count = 0
        self.pipeline = Pipeline(get_tokenizer(), langs, self._search)

    def _search(self, sources, search):
        self.search_count += 1
        results = []
        for source in sources:
            sentence = get_tokenizer().decode(source)
            self.inputs.append(sentence)
            texts = self.model(sentence)
            hypotheses = get_tokenizer().encode([texts] if isinstance(texts, str) else texts)
            results.append([Hypothesis(-1.0 - rank, ids) for rank, ids in enumerate(hypotheses[: search.n_best])])
        return results

    def translate(self, line, glossary=None, **search_options):
        # The vocabulary encodes nearly everything as bytes, so the default length limit would be too low.
        search = SearchConfig(limit_extra=10_000, **search_options)
        return self.pipeline.search([line], search, glossary)[0][0]


def replace_kana(sentence):
    """Write 文 for each run of kana, and copy the rest: a model that loses nothing."""
    return re.sub("[ぁ-ゖァ-ー]+", "文", sentence)


def ignore_source(sentence):
    """Write only 好: a model that loses everything."""
    return "好" * (len(sentence) + 1)


def build_lookup_model(outputs):
    """Return a model that writes `outputs[sentence]`, and ignores any other sentence."""
    return lambda sentence: outputs.get(sentence) or ignore_source(sentence)


ADVERSARIAL_MODELS = {
    "copies": replace_kana,
    "ignores the source": ignore_source,
    "writes nothing": lambda sentence: "",
    "repeats": lambda sentence: replace_kana(sentence) * 2,
    "reverses": lambda sentence: "".join(reversed(re.findall("[!-~]+|.", replace_kana(sentence)))),
    "changes numbers": lambda sentence: re.sub("[0-9]+", r"\g<0>0", replace_kana(sentence)),
    "adds syntax": lambda sentence: replace_kana(sentence) + "和%s、X9、</b>{}§⟦|\\n@#★",
    "is right in its second hypothesis": lambda sentence: [ignore_source(sentence), replace_kana(sentence)],
}
