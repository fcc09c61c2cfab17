"""The text of each token, for filters that read it and for `explain`."""

import functools
from typing import Any

import attrs

from lossdsl.errors import ModelError
from lossdsl.spec.settings import ModelSettings

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_TOKENS_PER_CHARACTER = 4


@attrs.define(slots=False)
class TokenTexts:
    """Decodes tokens so that their texts, joined, are the text of the whole. The tokenizer loads on first use."""

    source: Any  # a tokenizer, or the settings of a model that has one
    _cache: dict[tuple[int, ...], str] = attrs.field(init=False, factory=dict)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not isinstance(self.source, ModelSettings):
            return self.source
        import transformers

        try:
            return transformers.AutoTokenizer.from_pretrained(
                self.source.name, trust_remote_code=self.source.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise ModelError(f"model.name: cannot load the tokenizer of {self.source.name!r}: {error}") from error

    def __call__(self, token_ids: list[int]) -> list[str]:
        texts = []
        pending: tuple[int, ...] = ()
        for token in token_ids:
            pending = (*pending, token)
            text = self._decode(pending)
            # A character that is spread over several tokens goes to the last of them.
            if text.endswith(_UNFINISHED) and len(pending) < _MAX_TOKENS_PER_CHARACTER:
                texts.append("")
            else:
                texts.append(text)
                pending = ()
        if pending:
            texts[-1] = self._decode(pending)
        return texts

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """Tokens to decode after, and their text's length: some tokenizers drop a space at the very start."""
        ids = self.tokenizer.encode("a", add_special_tokens=False)
        return ids, len(self.tokenizer.decode(ids))

    def _decode(self, ids: tuple[int, ...]) -> str:
        if ids in self._cache:
            return self._cache[ids]
        anchor, length = self._anchor
        text: str = self.tokenizer.decode([*anchor, *ids], clean_up_tokenization_spaces=False)[length:]
        if len(ids) == 1:  # which bounds the cache by the vocabulary
            self._cache[ids] = text
        return text
