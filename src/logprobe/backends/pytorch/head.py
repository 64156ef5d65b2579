"""Logits for a tile of rows at a time. Only ids and the values asked for go back to the host."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from logprobe.backends.pytorch.kernels import Kernels
from logprobe.backends.pytorch.sampler import sample
from logprobe.backends.pytorch.weights import upload
from logprobe.program.arrays import Floats, Ints
from logprobe.program.scores import LogprobSpec, Scores
from logprobe.program.step import Reference, SampleRow, ScoreRows

Item = TypeVar("Item")
_TILE_ELEMENTS = 1 << 25
_FIXED_POINT = 2.0**40


def _by_spec(pairs: Sequence[tuple[LogprobSpec, Item]]) -> Iterator[tuple[LogprobSpec, list[Item]]]:
    groups: dict[Hashable, tuple[LogprobSpec, list[Item]]] = {}
    for spec, item in pairs:
        asked = spec.top, tuple(spec.token_ids), spec.ids_per_row, spec.ranks, spec.entropy
        key = *asked, spec.pooled, spec.stage, spec.logits, spec.temperature
        groups.setdefault(key, (spec, []))[1].append(item)
    return iter(groups.values())


def _deliver(found: Scores, scores: Scores, row: int) -> None:
    for name in Scores.__slots__:
        getattr(scores, name)[row : row + len(found)] = getattr(found, name)


def _own_ids(scored: ScoreRows) -> Ints:
    if scored.ids is None:
        return np.empty((len(scored.slots), 0), np.int32)
    return scored.ids[scored.row : scored.row + len(scored.slots)]


def best_ids(logits: Tensor, count: int) -> Tensor:
    """Finds the ids of each row's largest logits.

    With each id under its logit's bits there are no ties, so any top-k gives one result.
    """
    if count == 1:
        return logits.argmax(1, keepdim=True)
    bits = (logits + 0.0).view(torch.int32)  # Adding 0 turns -0 into 0.
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long()
    keys <<= 32
    keys -= torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count, dim=1).indices


class LogitsHead:
    def __init__(
        self, kernels: Kernels, logits_of: Callable[[Sequence[int]], Tensor], size: int
    ) -> None:
        self._kernels, self._logits_of = kernels, logits_of
        self._rows = max(1, _TILE_ELEMENTS // max(size, 1) // 128) * 128

    def score(self, score_rows: Sequence[ScoreRows]) -> None:
        for scored in score_rows:
            if scored.reference:
                self._compare(scored, scored.reference)
        for spec, group in _by_spec(
            [(each.spec, each) for each in score_rows if each.slots and not each.reference]
        ):
            slots = [slot for scored in group for slot in scored.slots]
            targets = np.array([token for scored in group for token in scored.targets], np.int64)
            ids, parts = np.concatenate([_own_ids(scored) for scored in group]), []
            for first in range(0, len(slots), self._rows):
                logits = self._logits_of(slots[first : first + self._rows])
                own = upload(targets[first : first + self._rows], logits.device)
                parts.append(self._scores(logits, own, spec, ids[first : first + self._rows]))
            found, first = Scores.join(parts), 0
            for scored in group:
                _deliver(
                    found[first : (first := first + len(scored.slots))], scored.scores, scored.row
                )

    def _compare(self, scored: ScoreRows, reference: Reference) -> None:
        logits_from = cast(Callable[[Floats], Tensor], reference.head)
        count = max(1, self._rows // 4)  # It has both models' logits, and their terms in 64 bits.
        for first in range(0, len(scored.slots), count):
            logits, row = self._logits_of(scored.slots[first : first + count]), scored.row + first
            rows = slice(row, row + len(logits))
            theirs = logits_from(reference.hidden[rows]).to(logits.device)
            targets = upload(np.array(scored.targets[first : first + count]), logits.device)
            ids = _own_ids(scored)[first : first + count]
            _deliver(self._scores(logits, targets, scored.spec, ids), scored.scores, row)
            _deliver(self._scores(theirs, targets, scored.spec, ids), reference.scores, row)
            log_p, log_q = (self._logprobs(each, targets) for each in (theirs, logits))
            # Integers add up to the same in any order.
            terms = (log_p.exp() * (log_p - log_q) * _FIXED_POINT).round().long()
            reference.kl[rows] = terms.sum(1).clamp(min=0).cpu().numpy() / _FIXED_POINT

    def _logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        summary = self._kernels.summarize(logits, targets)
        return logits - summary.peak[:, None] - summary.log_total[:, None]

    def sample(self, sample_rows: Sequence[SampleRow]) -> list[int]:
        tiles = (
            sample_rows[first : first + self._rows]
            for first in range(0, len(sample_rows), self._rows)
        )
        return [token for tile in tiles for token in self._sample_tile(tile)]

    def _sample_tile(self, sample_rows: Sequence[SampleRow]) -> list[int]:
        raw = self._logits_of([sample_row.slot for sample_row in sample_rows])
        processed = raw.clone()
        tokens = sample(self._kernels, processed, sample_rows)
        for row, sample_row in enumerate(sample_rows):
            if (kept := sample_row.kept) is not None and sample_row.kept_logprobs is not None:
                values = self._logprobs(processed[row : row + 1], tokens.new_zeros(1)).cpu().numpy()
                sample_row.kept_logprobs[: kept[0]] = values[0, kept[1 : kept[0] + 1]]
        for spec, members in _by_spec(
            [(d.spec, row) for row, d in enumerate(sample_rows) if d.spec]
        ):
            logits, targets = processed if spec.stage == "processed" else raw, tokens.clamp(min=0)
            if len(members) < len(sample_rows):
                rows = upload(np.array(members), raw.device)
                logits, targets = logits[rows], targets[rows]
            found = self._scores(logits, targets, spec)
            for place, row in enumerate(members):
                if (scores := sample_rows[row].scores) is not None:
                    _deliver(found[place : place + 1], scores, sample_rows[row].row)
        return tokens.tolist()

    def _scores(
        self, logits: Tensor, targets: Tensor, spec: LogprobSpec, own_ids: Ints | None = None
    ) -> Scores:
        if spec.stage == "tempered" and spec.temperature != 1:
            # By a tensor, as the sampler does: PyTorch would multiply by a number's reciprocal.
            logits = logits / logits.new_full((1,), spec.temperature)
        summary = self._kernels.summarize(logits, targets)
        columns = [targets[:, None]]
        if spec.top:
            columns.append(best_ids(logits, spec.top))
        if spec.token_ids:
            chosen = upload(np.array(spec.token_ids, np.int64), logits.device)
            if not spec.pooled:
                columns.append(chosen.expand(len(logits), -1))
        if own_ids is not None and spec.ids_per_row:
            columns.append(upload(own_ids, logits.device).long())
        ids = torch.cat(columns, dim=1)
        picked, log_total = logits.gather(1, ids), summary.log_total[:, None]
        if spec.pooled:
            own = self._kernels.summarize(logits[:, chosen], torch.zeros_like(targets))
            picked = torch.cat([picked, (own.peak + own.log_total)[:, None]], dim=1)
        if spec.logits:
            picked = torch.where(log_total.isnan(), log_total, picked)
        else:
            picked = picked - summary.peak[:, None] - log_total

        scores, values, top = (
            Scores.empty(len(logits), spec),
            picked.cpu().numpy(),
            slice(1, 1 + spec.top),
        )
        scores.values, scores.top_values, scores.chosen = (
            values[:, 0],
            values[:, top],
            values[:, top.stop :],
        )
        if spec.top:
            scores.top_ids[:] = ids[:, top].cpu().numpy()
        if spec.ranks:
            scores.ranks[:] = summary.rank.cpu().numpy()
        if spec.entropy:
            scores.entropy[:] = summary.entropy.cpu().numpy()
        return scores
