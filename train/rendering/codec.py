"""Text to tokens, such that what people and tools write never becomes a control token."""

import copy
import itertools
import re
import secrets
from collections.abc import Iterable
from typing import Any

from lossdsl.errors import ModelError

# Tags that the policy itself writes. A prompt that explains them means the tokens; a tool's output does not.
_POLICY_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}


class Codec:
    """Tokenizers match control tokens before they normalise text. `shield` breaks the match with a random marker,
    which this copy of the tokenizer deletes as it normalises, so the text is tokenized as any other would be.
    """

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import AddedToken, normalizers

        if not tokenizer.is_fast:
            raise ModelError(f"{tokenizer.name_or_path} has no fast tokenizer, whose offsets give each token its role")
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.model_max_length = 2**62  # lengths are checked elsewhere; this only warns
        self.marker = secrets.token_hex(12)
        self._backend = backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        template = str(tokenizer.chat_template)
        added = backend.get_added_tokens_decoder()
        control = {i: t for i, t in added.items() if t.special or (t.content[0] in "<[" and t.content in template)}
        for token in control.values():
            if token.normalized:
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                backend.add_tokens([AddedToken(token.content, special=token.special, normalized=False, **strips)])
        steps = [normalizers.Replace(self.marker, ""), *([backend.normalizer] if backend.normalizer else [])]
        backend.normalizer = normalizers.Sequence(steps)

        self.control_ids = frozenset(i for i, token in control.items() if token.content not in _POLICY_TAGS)
        self._hidden_ids = frozenset(i for i in self.control_ids if added[i].special)
        texts = {token.content for token in control.values() if len(token.content) > 1}
        self._in_tool_output, self._in_prompt = _first_characters(texts), _first_characters(texts - _POLICY_TAGS)

    def shield(self, text: str, role: str) -> str:
        return (self._in_tool_output if role == "tool" else self._in_prompt).sub(rf"\g<0>{self.marker}", text)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens, and the characters that each came from."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)  # unlike `encode`, frees the GIL
        return encoding.ids, encoding.offsets

    def decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    def plain_text(self, token_ids: list[int]) -> str:
        return self.decode([token for token in token_ids if token not in self._hidden_ids])


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each of `texts`, so that overlapping ones are all found."""
    groups = itertools.groupby(sorted(texts), key=lambda text: text[0])
    options = [f"{re.escape(first)}(?={'|'.join(re.escape(text[1:]) for text in rest)})" for first, rest in groups]
    return re.compile("|".join(options) or "(?!)")
