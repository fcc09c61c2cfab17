"""An open environment: it plays a rollout loop against a sampler, and scores the result."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from lossdsl.errors import Error, SamplerError
from lossdsl.rewards import Attempt, Reward
from lossdsl.rollouts import Rollout
from lossdsl.spec.environments import SampledEnv
from lossdsl.train.environments.episode import Episode, Rules, derive_seed
from lossdsl.train.environments.prompts import Prompt, usable_prompts
from lossdsl.train.environments.scoring import Score, combine, read_score
from lossdsl.train.environments.tools import Tool
from lossdsl.train.environments.worker import describe
from lossdsl.train.environments.workers import Workers
from lossdsl.train.rendering import Renderer

if TYPE_CHECKING:
    from lossdsl.train.samplers.base import Sampler


@attrs.frozen
class Task:
    """All that sets one type of environment apart."""

    prompt: Callable[[int], Prompt]
    size: int
    play: Callable[[Episode], Awaitable[Any]]  # may return a score
    generated: bool = True
    max_turns: int = 1
    reply_tokens: int = 0  # room in the default context for what follows each turn
    tools: Sequence[Tool] = ()
    adds_tool_messages: bool = False
    rewards: Sequence[Reward] = ()
    workers: Workers | None = None
    loop_timeout: float | None = None
    prompt_column: str = "prompt"


async def use_tools(episode: Episode) -> None:
    """The usual loop. It ends with a turn that calls no tool, or that was cut off."""
    while (turn := await episode.generate()) and not turn.truncated and await episode.call_tools():
        pass


class Environment:
    def __init__(self, spec: SampledEnv, task: Task, renderer: Renderer, seed: int) -> None:
        self.spec, self._task, self._seed = spec, task, seed
        self.generated = task.generated
        turn_tokens = spec.max_response_tokens + task.reply_tokens
        self.max_length = spec.max_total_tokens or spec.max_prompt_tokens + task.max_turns * turn_tokens
        chat = renderer.chat_format([tool.schema for tool in task.tools], spec.renderer, spec.template_kwargs)
        if task.tools or task.adds_tool_messages:
            chat.require_tool_messages()
        self._rules = Rules(spec, chat, {tool.name: tool for tool in task.tools}, task.max_turns, self.max_length)
        self._usable = usable_prompts(task.prompt, task.size, chat, spec)
        self.dropped = task.size - len(self._usable)

    def __len__(self) -> int:
        return len(self._usable)

    async def rollout(
        self,
        index: int,
        sampler: "Sampler",
        *,
        rollout_id: str,
        group_id: str,
        seed: int,
        temperature: float,
        top_p: float = 1.0,
        top_k: int = 0,
    ) -> Rollout:
        """A fault in a reward, a tool or the loop gives a rollout with an `error`. One in the sampler is raised."""
        from lossdsl.train.samplers.base import Request  # it imports torch

        number = self._usable[index]
        prompt = self._task.prompt(number)
        stops, limit = self._rules.chat.stop_token_ids, self.spec.max_response_tokens
        request = Request([], limit, stops, seed, temperature, top_p, top_k, affinity=group_id)
        episode = Episode(self._rules, prompt, derive_seed(self._seed, number), sampler, request)
        rollout = Rollout(rollout_id, group_id, self.spec.id, spans=[], temperature=temperature)
        rollout.info["prompt_index"] = number
        try:
            returned = await self._play(episode)
            await episode.finish()
            score = await self._score(episode, prompt, returned)
            rollout.info |= score.notes | json.loads(json.dumps(episode.info, allow_nan=False))
            rollout.reward, rollout.rewards = score.value, score.parts
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A loop that awaits a task which something else cancelled has failed; it has not been cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error
            cause = episode.fault or error
            if isinstance(cause, SamplerError):
                raise cause from None
            rollout.error = str(cause) if isinstance(cause, Error) else f"the rollout loop {describe(cause)}"
        rollout.spans = episode.spans
        rollout.stop_reason, rollout.policy_version = episode.stop_reason, episode.policy_version
        return rollout

    async def close(self) -> None:
        if self._task.workers:
            await self._task.workers.close()

    async def _play(self, episode: Episode) -> Any:
        seconds, loop = self._task.loop_timeout, asyncio.get_running_loop()
        if seconds is None:
            return await self._task.play(episode)

        def time_own_code(waiting: bool) -> None:
            if not deadline.expired():
                deadline.reschedule(None if waiting else loop.time() + seconds)

        try:
            async with asyncio.timeout(seconds) as deadline:
                episode.on_wait = time_own_code
                returned = await self._task.play(episode)
        except TimeoutError as error:
            if deadline.expired():
                raise Error(f"the rollout loop timed out after {seconds:g} s; `timeout` sets the limit") from error
            raise
        finally:
            episode.on_wait = lambda waiting: None
        if episode.fault:
            raise episode.fault
        return returned

    async def _score(self, episode: Episode, prompt: Prompt, returned: Any) -> Score:
        scores = [] if returned is None else [(self.spec.id, 1.0, read_score(returned))]
        if self._task.workers and self._task.rewards:
            attempt = self._attempt(episode, prompt)
            for reward in self._task.rewards:
                score = await self._task.workers.call(f"reward {reward.label}", attempt, episode.pickled_state)
                scores.append((reward.label, reward.weight, score))
        return combine(scores)

    def _attempt(self, episode: Episode, prompt: Prompt) -> Attempt:
        written: Any = prompt.row.get(self._task.prompt_column)
        last = episode.turns[-1]
        return Attempt(
            row=episode.row,
            ground_truth=prompt.ground_truth,
            prompt=written or [{"role": message.role, "content": message.content} for message in episode.opening],
            completion=episode.completion,
            completion_ids=[token for span in episode.spans if span.sampled for token in span.token_ids],
            text=last.text,
            answer=last.answer,
            state={},
            policy_version=episode.policy_version or 0,
        )
