"""Any Jinja chat template. Marks put around each message's content show where the template placed it."""

import bisect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lossdsl.errors import DataError
from lossdsl.train.rendering.chat import ChatFormat, Message, Piece, ToolCall, ToolSchema, group_pieces, split_thinking
from lossdsl.train.rendering.codec import Codec

_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_HOW_TO_CALL = """You can use these tools:
{}
To use one, write <tool_call>{{"name": "TOOL", "arguments": {{"PARAMETER": VALUE}}}}</tool_call> and stop."""
_QUESTION, _SYSTEM = Message("user", "Q"), Message("system", "S")


class GenericFormat(ChatFormat):
    """Tool calls are JSON in `<tool_call>` tags. A template with no such convention gets it in the prompt."""

    def __init__(
        self, codec: Codec, tools: Sequence[ToolSchema], options: Mapping[str, Any], eos_ids: Sequence[int]
    ) -> None:
        super().__init__(codec, tools)
        if not codec.tokenizer.chat_template:
            raise DataError("the model has no chat template; save one as chat_template.jinja in its folder")
        for key in options:
            if key not in str(codec.tokenizer.chat_template):
                raise DataError(f"template_kwargs: the chat template never reads {key!r}; check its spelling")
        self._options = dict(options)
        self._marks = re.compile(rf"{codec.marker[::-1]}(\d+)([SE])")
        self._instructions = ""
        if tools and not self._teaches_tool_calls():
            self._instructions = _HOW_TO_CALL.format("\n".join(_json(tool["function"]) for tool in tools))
        self._takes_system = self._shows([_SYSTEM, _QUESTION])
        self.stop_token_ids = self._stop_tokens(eos_ids)

    def _render(self, messages: Sequence[Message]) -> list[Piece]:
        return self._tokenize(self._apply(messages, mark_from=0), messages)

    def _extend(
        self, prompt_end: list[int], sampled: list[int], new: Sequence[Message], *, system: bool, thinking: bool
    ) -> list[Piece] | None:
        # A short stand-in for the history keeps the cost of a turn from growing with the conversation.
        history = [_SYSTEM, _QUESTION] if system else [_QUESTION]
        prompt = self._apply(history)
        if prompt.rstrip().endswith("<think>"):
            prefill, written = prompt[prompt.rindex("<think>") :], "T\n</think>\n\nA"
        else:
            prefill, written = "", "<think>\nT\n</think>\n\nA" if thinking else "A"
        history.append(Message("assistant", prefill + written))
        following = self._apply([*history, *new], mark_from=len(history))
        if not following.startswith(prompt + written):
            return None
        first, *rest = self._tokenize(following[len(prompt + written) :], new)
        if sampled[-1] not in self.stop_token_ids:
            return [first, *rest]
        # The policy closed its own turn, which must be as the template would have.
        if first.message is not None or sampled[-1] not in first.token_ids:
            return None
        end = first.token_ids.index(sampled[-1])
        return None if self.codec.decode(first.token_ids[:end]).strip() else [Piece(first.token_ids[end + 1 :]), *rest]

    def _parse(self, prompt_end: list[int], sampled: list[int], text: str) -> tuple[Message, tuple[ToolCall, ...]]:
        attempts = _CALL.findall(split_thinking(text)[1])
        return Message("assistant", text), tuple(_read_call(body, bool(closed)) for body, closed in attempts)

    def _stop_tokens(self, eos_ids: Sequence[int]) -> tuple[int, ...]:
        """The model's own, and the token that the template ends a turn with if they miss it, as a base model's do."""
        question, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": self.codec.marker}
        texts = self._template([question, answer], next_turn=False), self._template([question, answer, question])
        last, followed = (self.codec.encode(text.partition(self.codec.marker)[2])[0] for text in texts)
        ends = [token for token in last + followed if token in self.codec.control_ids]
        return tuple(dict.fromkeys([*eos_ids, *(ends[:1] if set(last).isdisjoint(eos_ids) else ())]))

    def _teaches_tool_calls(self) -> bool:
        try:
            text = self._apply([_QUESTION])
        except DataError:
            return False
        return all(part in text for part in ("<tool_call>", '"arguments"', self.tools[0]["function"]["name"]))

    def _shows(self, messages: Sequence[Message]) -> bool:
        try:
            text = self._template([{"role": m.role, "content": f"{m.role}{self.codec.marker}"} for m in messages])
        except DataError:
            return False
        return all(f"{message.role}{self.codec.marker}" in text for message in messages)

    def _apply(self, messages: Sequence[Message], mark_from: int | None = None) -> str:
        chat = []
        for index, message in enumerate(messages):
            content = self.codec.shield(_with_calls(message), message.role)
            if mark_from is not None and index >= mark_from:
                content = self._mark(content, message.role, index - mark_from)
            name = {"name": message.tool_name} if message.tool_name else {}
            chat.append({"role": message.role, "content": content, **name})
        if self._instructions and chat[0]["role"] == "system":
            chat[0]["content"] += f"\n\n{self._instructions}"
        elif self._instructions and self._takes_system:
            chat.insert(0, {"role": "system", "content": self._instructions})
        elif self._instructions:
            chat[0]["content"] = f"{self._instructions}\n\n{chat[0]['content']}"
        return self._template(chat)

    def _template(self, chat: list[dict[str, str]], *, next_turn: bool = True) -> str:
        tools = self.tools if self.tools and not self._instructions else None
        try:
            return str(
                self.codec.tokenizer.apply_chat_template(
                    chat, tools=tools, add_generation_prompt=next_turn, tokenize=False, **self._options
                )
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in chat[-4:])
            raise DataError(f"the chat template refuses a conversation that ends {roles}: {error}") from error

    def _mark(self, content: str, role: str, index: int) -> str:
        """The marks go inside whatever a template may strip: white space, and an assistant's thinking."""
        answer = content.rpartition("</think>")[2] if role == "assistant" else content
        start, end = len(content) - len(answer.lstrip()), len(content.rstrip())
        if start >= end:
            return content
        mark = f"{self.codec.marker[::-1]}{index}"
        return f"{content[:start]}{mark}S{content[start:end]}{mark}E{content[end:]}"

    def _tokenize(self, marked: str, messages: Sequence[Message]) -> list[Piece]:
        text = self._marks.sub("", marked)
        bounds: dict[int, dict[str, int]] = {}
        removed = 0
        for mark in self._marks.finditer(marked):
            bounds.setdefault(int(mark[1]), {}).setdefault(mark[2], mark.start() - removed)  # a repeat is markup
            removed += len(mark[0])
        token_ids, offsets = self.codec.encode(text)
        owners: list[int | None] = [None] * len(token_ids)
        for index, bound in bounds.items():
            if len(bound) < 2:
                continue
            start, end, content = bound["S"], bound["E"], messages[index].content
            if text.endswith(indent := content[: len(content) - len(content.lstrip())], 0, start):
                start -= len(indent)
            if text.startswith(trailing := content[len(content.rstrip()) :], end):
                end += len(trailing)
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
            # A control token that swallows the white space beside it is still markup.
            owners[first:last] = [None if token in self.codec.control_ids else index for token in token_ids[first:last]]
        return group_pieces(token_ids, owners)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_calls(message: Message) -> str:
    """Calls go in as text, because many templates drop structured ones."""
    calls = [
        f"<tool_call>\n{_json({'name': c.name, 'arguments': c.arguments})}\n</tool_call>" for c in message.tool_calls
    ]
    thinking = f"<think>\n{message.reasoning}\n</think>\n\n" if message.reasoning else ""
    return thinking + "\n".join(filter(None, [message.content, *calls]))


def _read_call(body: str, closed: bool) -> ToolCall:
    if not closed:
        return ToolCall(fault="<tool_call> is never closed")
    try:
        call = json.loads(body)
    except (ValueError, RecursionError) as error:
        return ToolCall(fault=f"the tool call is not valid JSON ({error})")
    if not isinstance(call, dict):
        return ToolCall(fault="a tool call must be a JSON object")
    return ToolCall.checked(call.get("name"), call.get("arguments", {}))
