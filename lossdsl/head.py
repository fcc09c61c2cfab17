"""The language-model head, fused with a loss: three matmuls per tile of rows, and one tile of logits in memory."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

# (start, logprobs, entropy) -> the loss of the rows from `start` on
RowLoss = Callable[[int, Tensor, Tensor | None], Tensor]

# By device type: the rows in a tile, and the logits that a tile may grow to in order to hold a whole rollout.
_TILE_ROWS = {"cpu": 512, "cuda": 4096}
_MAX_TILE_LOGITS = {"cpu": 2**27, "cuda": 2**30}
# A CPU walks a tile in strips of this many logits, so that the softmax's temporaries stay in its cache.
_STRIP_LOGITS = 2**17


def maths_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@attrs.frozen(eq=False)
class Head:
    """logits = softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap) / temperature."""

    weight: Tensor
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    fp32_logits: bool = False

    @torch.no_grad()
    def score(
        self, hidden: Tensor, targets: Tensor, temperature: Tensor, entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's logprob of its target, and its entropy if asked for, with no gradient."""
        with torch.autocast(hidden.device.type, enabled=False):
            return _Tiles(self, hidden, targets, temperature, entropy).score(0, len(hidden))

    def loss(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: Tensor,
        row_loss: RowLoss,
        *,
        entropy: bool = False,
        whole: Sequence[tuple[int, int]] = (),
    ) -> Tensor:
        """The sum of `row_loss` over runs of rows, none of which cuts a run of `whole`.

        The gradients are computed at once, while each tile's logits are still there, and handed over in backward.
        """
        operands = (hidden, self.weight, self.bias)
        wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            longest = max((stop - start for start, stop in whole), default=0)
            tiles = _Tiles(self, hidden, targets, temperature, entropy, longest)
            gradients = tiles.empty_gradients(wanted)
            total = hidden.new_zeros((), dtype=tiles.dtype)
            for start, stop in _blocks(len(hidden), tiles.rows, whole):
                logprobs, entropies = tiles.score(start, stop)
                if not any(wanted):
                    total += row_loss(start, logprobs, entropies)
                    continue
                with torch.enable_grad():
                    scores = [score.requires_grad_() for score in (logprobs, entropies) if score is not None]
                    loss = row_loss(start, logprobs, entropies)
                    slopes = torch.autograd.grad(loss, scores, materialize_grads=True)
                total += loss
                tiles.backward(start, stop, slopes, gradients)
        result: Tensor = _Precomputed.apply(total, gradients, *operands) if any(wanted) else total
        return result


def _blocks(rows: int, tile_rows: int, whole: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Runs of at most a tile that cut no run of `whole`. One that is longer than a tile is a block of its own."""
    start = 0
    while start < rows:
        stop = min(start + tile_rows, rows)
        place = bisect.bisect_left(whole, (stop, 0)) - 1
        if place >= 0 and whole[place][1] > stop:
            stop = whole[place][0] if whole[place][0] > start else whole[place][1]
        yield start, stop
        start = stop


class _Tiles:
    """One buffer of logits, reused for each tile of rows."""

    def __init__(
        self, head: Head, hidden: Tensor, targets: Tensor, temperature: Tensor, entropy: bool, longest: int = 0
    ) -> None:
        self.dtype = maths_dtype(hidden.dtype)
        # Matmuls run in the precision of the hidden states, as they would under autocast.
        self._hidden, self._weight, self._bias = hidden, head.weight.to(hidden.dtype), head.bias
        self._targets, self._temperature = targets[:, None], temperature.to(self.dtype)[:, None]
        self._transform = head.logit_scale, head.softcap
        self._entropy = entropy
        kind, vocabulary = "cuda" if hidden.is_cuda else "cpu", len(head.weight)
        self.rows = max(_TILE_ROWS[kind], min(longest, _MAX_TILE_LOGITS[kind] // vocabulary))
        self._strip_rows = self.rows if hidden.is_cuda else max(1, _STRIP_LOGITS // vocabulary)
        dtype = maths_dtype(hidden.dtype) if head.fp32_logits else hidden.dtype
        self._buffer = hidden.new_empty((min(self.rows, len(hidden)), vocabulary), dtype=dtype)
        self._buffered: slice | None = None

    def empty_gradients(self, wanted: list[bool]) -> list[Tensor | None]:
        shapes = (self._hidden.shape, self._weight.shape, self._weight.shape[:1])
        dtypes = (self._hidden.dtype, self.dtype, self.dtype)  # sums over tiles are kept in fp32
        # The first tile overwrites the weight's gradient, which saves a pass over the largest tensor here.
        self._fresh = len(self._hidden) > 0
        makers = (torch.empty, torch.empty if self._fresh else torch.zeros, torch.zeros)
        return [
            make(shape, dtype=dtype, device=self._hidden.device) if want else None
            for want, make, shape, dtype in zip(wanted, makers, shapes, dtypes, strict=True)
        ]

    def score(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        scores = self._hidden.new_empty((2 if self._entropy else 1, stop - start), dtype=self.dtype)
        score_rows = _on_device(_score_rows, self._hidden)
        for tile in _slices(start, stop, self.rows):
            for strip, logits in self._strips(tile):
                scores[:, strip.start - start : strip.stop - start] = score_rows(
                    logits, self._bias, self._targets[strip], self._temperature[strip], *self._transform, self._entropy
                )
        return scores[0].clone(), scores[1].clone() if self._entropy else None

    def backward(self, start: int, stop: int, slopes: Sequence[Tensor], gradients: list[Tensor | None]) -> None:
        """Adds to `gradients` those of a block, from the loss's slopes in its logprobs and entropies."""
        hidden_gradient, weight_gradient, bias_gradient = gradients
        overwrite_rows = _on_device(_overwrite_with_gradient, self._hidden)
        for tile in reversed(_slices(start, stop, self.rows)):  # the last tile's logits are still in the buffer
            for strip, logits in self._strips(tile):
                own = [slope[strip.start - start : strip.stop - start, None] for slope in slopes]
                overwrite_rows(
                    logits, self._bias, self._targets[strip], self._temperature[strip], *self._transform, *own
                )
            self._buffered = None
            logit_gradient = self._buffer[: tile.stop - tile.start].to(self._hidden.dtype)
            if hidden_gradient is not None:
                torch.mm(logit_gradient, self._weight, out=hidden_gradient[tile])
            if weight_gradient is not None:
                _matmul_into(weight_gradient, logit_gradient.T, self._hidden[tile], add=not self._fresh)
            if bias_gradient is not None:
                bias_gradient += logit_gradient.sum(0, dtype=self.dtype)
            self._fresh = False

    def _strips(self, tile: slice) -> Iterator[tuple[slice, Tensor]]:
        """The rows of a tile with their raw logits, which are computed unless the buffer holds them."""
        logits = self._buffer[: tile.stop - tile.start]
        if self._buffered != tile:
            _matmul_into(logits, self._hidden[tile], self._weight.T, add=False)
            self._buffered = tile
        return zip(_slices(tile.start, tile.stop, self._strip_rows), logits.split(self._strip_rows), strict=True)


def _slices(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """`out (+)= left @ right`, never rounded to the operands' precision when `out` is wider."""
    if out.dtype != left.dtype and out.is_cuda and out.dtype == torch.float32:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(add))


def _tempered(
    raw: Tensor, bias: Tensor | None, temperature: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The logits that the softmax sees, and their slope in the raw ones."""
    logits = raw.to(temperature.dtype) if bias is None else raw.to(temperature.dtype) + bias
    if softcap is None:
        return logits * (scale / temperature), scale / temperature
    squashed = (logits * (scale / softcap)).tanh()
    return squashed * (softcap / temperature), (1 - squashed.square()) * (scale / temperature)


def _score_rows(
    raw: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: Tensor,
    scale: float,
    softcap: float | None,
    entropy: bool,
) -> Tensor:
    logprobs = _tempered(raw, bias, temperature, scale, softcap)[0].log_softmax(1)
    chosen = logprobs.gather(1, targets)
    return torch.cat([chosen, -_p_log_p(logprobs).sum(1, keepdim=True)], 1).T if entropy else chosen.T


def _overwrite_with_gradient(
    raw: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: Tensor,
    scale: float,
    softcap: float | None,
    logprob_slope: Tensor,
    entropy_slope: Tensor | None = None,
) -> None:
    logits, slope = _tempered(raw, bias, temperature, scale, softcap)
    probabilities = logits.softmax(1)
    gradient = probabilities * -logprob_slope
    if entropy_slope is not None:
        terms = _p_log_p(logits.log_softmax(1))
        gradient -= entropy_slope * (terms - probabilities * terms.sum(1, keepdim=True))
    raw.copy_(gradient.scatter_add_(1, targets, logprob_slope).mul_(slope))


def _p_log_p(logprobs: Tensor) -> Tensor:
    # The floor keeps a logit of minus infinity, which a bias may hold, from giving 0 * inf.
    return logprobs.exp() * logprobs.clamp(min=-1e30)


def _on_device(function: Callable[..., Any], like: Tensor) -> Callable[..., Any]:
    return _compiled(function) if like.is_cuda else function


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


class _Precomputed(torch.autograd.Function):
    """Gives a scalar the gradients that were computed along with it."""

    @staticmethod
    def forward(context: Any, total: Tensor, gradients: list[Tensor | None], *operands: Tensor | None) -> Tensor:
        context.save_for_backward(*gradients)
        return total.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not upstream.is_cuda and upstream == 1:  # looking costs a CPU nothing, and saves it a copy of the weight
            return None, None, *context.saved_tensors
        return None, None, *(None if saved is None else saved * upstream for saved in context.saved_tensors)
