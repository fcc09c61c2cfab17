"""An event loop in a thread, for the synchronous trainer to hand sampling to."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")
_POLL_SECONDS = 0.1


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lossdsl-sampling", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, _T], check: Callable[[], None] = lambda: None) -> _T:
        """Waits for `work`, and cancels it if `check`, which is called meanwhile, raises."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                check()
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self.run(_cancel_the_rest())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_the_rest() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=10)  # a user's loop may swallow its cancellation
