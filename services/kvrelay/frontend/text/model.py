"""What the frontend knows of the model: everything but its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import msgspec

from kvrelay.frontend.errors import ApiError
from kvrelay.frontend.fields import Body, Fraction, Json, RepetitionPenalty, Temperature, TopK
from kvrelay.frontend.text.formats import MARKERS
from kvrelay.frontend.text.grammar_check import GrammarChecker
from kvrelay.frontend.text.quoting import Quoter
from kvrelay.frontend.text.template import ChatTemplate
from kvrelay.frontend.text.vocabulary import BareVocabulary, Vocabulary
from kvrelay.loading.checkpoint import locate, tokenizer_digest, tokenizer_file
from kvrelay.models.config import SamplingDefaults, read_config
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.settings import FrontendSettings


@dataclass(frozen=True, slots=True)
class ServedModel:
    names: tuple[str, ...]
    """Those that a request may give."""
    context_len: int
    vocab_size: int
    """The model's, which may differ from the tokenizer's."""
    token_ids: tuple[int, ...]
    """0 to vocab_size. Prompts share these objects, and so take 8 bytes a token and not 36."""
    tokenizer_digest: str
    eos_token_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, float]
    """Request fields, used where a request gives none. Empty without --generation-config."""
    vocabulary: Vocabulary
    template: ChatTemplate
    quoter: Quoter | None
    """None if a message may spell control tokens."""
    grammar_checker: GrammarChecker

    @classmethod
    def load(cls, settings: FrontendSettings) -> Self:
        folder = locate(settings.model, settings.revision, weights=False)
        config = read_config(folder).card
        defaults = config.sampling_defaults if settings.generation_config else SamplingDefaults()
        file, size = tokenizer_file(folder), config.vocab_size
        vocabulary = Vocabulary(file, size) if file else BareVocabulary(size)
        template = ChatTemplate(folder, settings.chat_template)
        return cls(
            names=settings.model_names,
            context_len=config.context_len(settings.max_model_len),
            vocab_size=config.vocab_size,
            token_ids=tuple(range(size)),
            tokenizer_digest=tokenizer_digest(folder),
            eos_token_ids=tuple(sorted(vocabulary.eos_token_ids.union(config.eos_token_ids))),
            sampling_defaults=_as_fields(defaults),
            vocabulary=vocabulary,
            template=template,
            quoter=_quoter(vocabulary, template) if settings.quote_control_tokens else None,
            grammar_checker=GrammarChecker(MARKERS),
        )

    @property
    def name(self) -> str:
        """The one that replies give."""
        return self.names[0]

    def with_sampling_defaults(self, fields: Json) -> Json:
        return fields | {k: v for k, v in self.sampling_defaults.items() if fields.get(k) is None}

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            message = f"The model {name!r:.200} is not served here; {self.name!r} is."
            raise ApiError(404, message, param="model", code="model_not_found")


def _quoter(vocabulary: Vocabulary, template: ChatTemplate) -> Quoter:
    """Not every control token is marked as special, and not every added token is one."""
    return Quoter(
        text
        for text, token_id in vocabulary.added_tokens.items()
        if not vocabulary.plain_bytes[token_id] or text in MARKERS or template.spells(text)
    )


class _DefaultRanges(Body, kw_only=True):
    """A checkpoint's defaults must be values that a request could send."""

    temperature: Temperature = 1.0
    top_p: Fraction = 1.0
    top_k: TopK = 0
    min_p: Fraction = 0.0
    repetition_penalty: RepetitionPenalty = 1.0


def _as_fields(defaults: SamplingDefaults) -> dict[str, float]:
    given = {k: v for k, v in msgspec.structs.asdict(defaults).items() if v is not None}
    try:
        _DefaultRanges.parse(given)
    except ApiError as error:
        raise StartupError(f"generation_config.json has an invalid {error.message}") from error
    return given
