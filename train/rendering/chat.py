"""Messages, and what it takes to turn them into tokens and back."""

import abc
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from lossdsl.errors import DataError
from lossdsl.train.rendering.codec import Codec

ToolSchema = dict[str, Any]  # in OpenAI's form

_THINK_TAG = re.compile(r"</?think>")
_PREFILLED_TAGS = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
_TEMPLATE_TAIL = 16  # tokens: enough to hold the think tags that end a generation prompt


@attrs.frozen
class ToolCall:
    """One attempt at a call. `fault` says why it could not be read."""

    name: str | None = None
    arguments: dict[str, Any] = attrs.field(factory=dict, hash=False)
    fault: str | None = None

    @classmethod
    def checked(cls, name: object, arguments: object) -> "ToolCall":
        if not isinstance(name, str):
            return cls(fault='a tool call needs a "name"')
        if not isinstance(arguments, dict):
            return cls(name, fault='"arguments" must be a JSON object')
        return cls(name, arguments)


@attrs.frozen
class Message:
    role: str
    content: str
    tool_name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()


@attrs.define
class Piece:
    """A run of tokens: the content of the message at index `message`, or markup when that is None."""

    token_ids: list[int]
    message: int | None = None
    text: str | None = None  # kept once decoded, because a group's rollouts share their opening's pieces


@attrs.frozen
class Turn:
    """What the policy wrote in one turn."""

    text: str  # all of it, without special tokens
    answer: str  # what follows its thinking
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    truncated: bool
    malformed_thinking: bool
    message: Message  # the turn as the template takes it back


class ChatFormat(abc.ABC):
    """One model's chat format, with one environment's tools."""

    stop_token_ids: tuple[int, ...]

    def __init__(self, codec: Codec, tools: Sequence[ToolSchema]) -> None:
        self.codec = codec
        self.tools = list(tools)
        self.opening = functools.lru_cache(maxsize=256)(self.render)  # a group's rollouts all ask for the same one

    @abc.abstractmethod
    def _render(self, messages: Sequence[Message]) -> list[Piece]: ...

    @abc.abstractmethod
    def _extend(
        self, prompt_end: list[int], sampled: list[int], new: Sequence[Message], *, system: bool, thinking: bool
    ) -> list[Piece] | None: ...

    @abc.abstractmethod
    def _parse(self, prompt_end: list[int], sampled: list[int], text: str) -> tuple[Message, tuple[ToolCall, ...]]: ...

    def render(self, messages: tuple[Message, ...]) -> list[Piece]:
        """The whole conversation, up to where the next turn starts."""
        return _with_every_message(self._render(messages), messages)

    def extend(
        self, prompt_end: list[int], sampled: list[int], new: Sequence[Message], *, system: bool, thinking: bool
    ) -> list[Piece] | None:
        """The tokens between a sampled turn and the next, or None if the template may rewrite what came before.

        `system` and `thinking` say whether the conversation so far holds a system message, and any reasoning.
        """
        pieces = self._extend(prompt_end, sampled, new, system=system, thinking=thinking)
        return None if pieces is None else _with_every_message(pieces, new)

    def require_tool_messages(self) -> None:
        """Raises now what the first tool reply would raise."""
        name = self.tools[0]["function"]["name"] if self.tools else "tool"
        call = Message("assistant", "A", tool_calls=(ToolCall(name),) if self.tools else ())
        self.render((Message("user", "Q"), call, Message("tool", "R", name)))

    def parse(self, prompt_end: list[int], sampled: list[int], *, truncated: bool) -> Turn:
        body = sampled[:-1] if sampled and sampled[-1] in self.stop_token_ids else sampled
        prefill = _PREFILLED_TAGS.search(self.codec.decode(prompt_end[-_TEMPLATE_TAIL:]))
        assert prefill
        text = self.codec.plain_text(body)
        thought_from_start = prefill[0] + text if prefill[1] and not prefill[2] else text
        # Some templates turn thinking off with a lone closing tag.
        tags = (["<think>", "</think>"] if prefill[2] else []) + _THINK_TAG.findall(thought_from_start)
        message, tool_calls = self._parse(prompt_end, sampled, thought_from_start)
        reasoning, answer = split_thinking(message.content)
        malformed = tags not in ([], ["<think>", "</think>"])
        return Turn(text, answer.strip(), message.reasoning or reasoning, tool_calls, truncated, malformed, message)


def split_thinking(text: str) -> tuple[str, str]:
    """The reasoning and the answer. Thinking that never ends leaves no answer."""
    before, _, answer = text.rpartition("</think>")
    answer, _, unfinished = answer.partition("<think>")
    return (before.rpartition("<think>")[2] or unfinished).strip(), answer


def group_pieces(token_ids: Iterable[int], owners: Iterable[int | None]) -> list[Piece]:
    runs = itertools.groupby(zip(token_ids, owners, strict=True), key=lambda pair: pair[1])
    return [Piece([token for token, _ in run], owner) for owner, run in runs]


def _with_every_message(pieces: list[Piece], messages: Sequence[Message]) -> list[Piece]:
    shown = {piece.message for piece in pieces}
    for index, message in enumerate(messages):
        if index not in shown and message.role != "assistant" and message.content.strip():
            raise DataError(
                f"the chat template drops {message.role} messages, so the model would never read them; "
                "use a model whose template has that role, or set `renderer` to the model's family"
            )
    return pieces
