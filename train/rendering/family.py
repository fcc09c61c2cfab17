"""The model families that the `renderers` package knows, with their own tool-call and reasoning syntax."""

from collections.abc import Mapping, Sequence
from typing import Any

import renderers
from renderers.base import MODEL_RENDERER_MAP

from lossdsl.errors import DataError, suggest
from lossdsl.train.rendering.chat import ChatFormat, Message, Piece, ToolCall, ToolSchema, group_pieces
from lossdsl.train.rendering.codec import Codec


def family_of(model_name: str) -> str:
    return str(MODEL_RENDERER_MAP.get(model_name, "generic"))


class FamilyFormat(ChatFormat):
    def __init__(self, codec: Codec, tools: Sequence[ToolSchema], options: Mapping[str, Any], family: str) -> None:
        super().__init__(codec, tools)
        # The package's fallback is left out: it cannot tell content from markup.
        if family not in (families := set(MODEL_RENDERER_MAP.values())):
            raise DataError(f"renderer: there is no family {family!r}; {suggest(family, {*families, 'generic'})}")
        try:
            config = renderers.config_from_name(family)
            self._renderer = renderers.create_renderer(codec.tokenizer, config, chat_template_kwargs=options)
        except Exception as error:
            raise DataError(f"renderer: {family!r} does not fit this model or template_kwargs: {error}") from error
        self.stop_token_ids = tuple(self._renderer.get_stop_token_ids())
        # A family with an encoder of its own would keep the marker; it tells text from control tokens itself.
        probe = self._renderer.render_ids([{"role": "user", "content": f"Q{codec.marker}"}])
        self._shields = codec.marker not in codec.decode(probe)

    def _render(self, messages: Sequence[Message]) -> list[Piece]:
        try:
            rendered = self._renderer.render(self._chat(messages), tools=self.tools or None, add_generation_prompt=True)
        except (ValueError, TypeError) as error:
            raise DataError(f"the chat template refuses the conversation: {error}") from error
        return self._pieces(rendered, 0)

    def _extend(
        self, prompt_end: list[int], sampled: list[int], new: Sequence[Message], *, system: bool, thinking: bool
    ) -> list[Piece] | None:
        rendered = self._renderer.bridge_to_next_turn(prompt_end, sampled, self._chat(new), tools=self.tools or None)
        kept = prompt_end + sampled
        return self._pieces(rendered, len(kept)) if rendered and rendered.token_ids[: len(kept)] == kept else None

    def _parse(self, prompt_end: list[int], sampled: list[int], text: str) -> tuple[Message, tuple[ToolCall, ...]]:
        parsed = self._renderer.parse_response(sampled, tools=self.tools or None, prompt_ids=prompt_end)
        calls = tuple(
            ToolCall.checked(call.name, call.arguments)
            if call.status in ("ok", "unknown_tool")
            else ToolCall(fault=f"the tool call cannot be read ({call.status.replace('_', ' ')})")
            for call in parsed.tool_calls
        )
        # Some families take a tool reply only after a call, so one that could not be read goes back as a call too.
        kept = tuple(
            ToolCall("unreadable", {"text": attempt.raw}) if call.fault else call
            for attempt, call in zip(parsed.tool_calls, calls, strict=True)
        )
        return Message("assistant", parsed.content, reasoning=parsed.reasoning_content, tool_calls=kept), calls

    def _chat(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        chat = []
        for message in messages:
            content, reasoning = (
                self.codec.shield(text, message.role) if self._shields else text
                for text in (message.content, message.reasoning or "")
            )
            calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in message.tool_calls]
            extras = {"name": message.tool_name, "reasoning_content": reasoning, "tool_calls": calls}
            chat.append({"role": message.role, "content": content} | {k: v for k, v in extras.items() if v})
        return chat

    def _pieces(self, rendered: Any, start: int) -> list[Piece]:
        token_ids, markup = rendered.token_ids[start:], self.codec.control_ids
        tokens = zip(token_ids, rendered.message_indices[start:], rendered.is_content[start:], strict=True)
        owners = [index if content and index >= 0 and token not in markup else None for token, index, content in tokens]
        return group_pieces(token_ids, owners)
