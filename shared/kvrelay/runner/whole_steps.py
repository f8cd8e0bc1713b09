"""Whole-step graphs, and the check that lets them take over from graphs of the forward pass.

They also replay drafts, the output layer and sampling, and keep block tables and the histories of
penalties on the device. The forward graphs have been captured first, so that falling back to them
asks nothing more of a device on which a capture has just failed.
"""

import logging
from collections.abc import Callable
from functools import partial

from kvrelay.kernels.search import ROUNDS, Candidate
from kvrelay.kernels.triton import TritonBackend
from kvrelay.kernels.triton.graph_sampler import GraphSampler
from kvrelay.kernels.triton.paging import SPAN_STEP
from kvrelay.kernels.triton.sampler import TritonSampler
from kvrelay.kernels.tuner import Tuner, Untuned
from kvrelay.loading.loader import LoadedModel
from kvrelay.runner import probe
from kvrelay.runner.batch import Batcher
from kvrelay.runner.grammar import Grammars
from kvrelay.runner.graphs import Graphs, buckets
from kvrelay.runner.histories import Histories
from kvrelay.runner.lockstep import Lockstep, no_leaving
from kvrelay.runner.picks import PickPlanner
from kvrelay.runner.stages import Stages
from kvrelay.runner.tables import ResidentTables
from kvrelay.runtime.errors import StartupError, first_line
from kvrelay.scheduling.step import ChunkResult, Step

log = logging.getLogger(__name__)

Run = Callable[[Stages, Step], list[ChunkResult]]
"""Gives what goes wrong in a step as its chunks' errors."""

FORWARD, WHOLE = "graphs of the forward pass", "whole-step graphs"
_ROWS_PER_SEQUENCE, _MOST_DRAFTED_ROWS = 16, 512
"""Beyond this many rows, the device takes longer over an op than the host takes to launch it."""


class _Declined(Exception):
    """Why this rank keeps the forward graphs."""


def choose_stages(
    model: LoadedModel, grammars: Grammars, max_seqs: int, exact: bool, forward: Stages, run: Run
) -> Stages:
    """Whole-step graphs if they agree with `forward`, to the bit if `exact`, and are faster.

    All ranks choose alike. It raises only if the device is broken, or the ranks are out of step.
    """
    assert isinstance(model.backend, TritonBackend)
    tuner, ranks = model.backend.tuner, Lockstep(model)
    if isinstance(tuner, Untuned) and tuner.keeps_incumbents:
        return forward
    try:
        whole = _capture(model, grammars, max_seqs, forward, ranks)
        ranks.vote()
        if not isinstance(tuner, Untuned):
            _compare(model, tuner, max_seqs, exact, forward, whole, run)
            ranks.vote()
        return whole
    except StartupError:
        raise
    except Exception as error:
        cause = first_line(error)  # The exception's frames hold memory, so it is not kept.
    ranks.leave()
    log.warning("using %s, and not %s: %s", FORWARD, WHOLE, cause)
    return forward


def _compare(
    model: LoadedModel,
    tuner: Tuner,
    max_seqs: int,
    exact: bool,
    forward: Stages,
    whole: Stages,
    run: Run,
) -> None:
    steps, errors = probe.Probe(model, max_seqs), []
    if not steps.streams:
        raise _Declined("the KV pool or the context is too small to compare them")

    def candidate(name: str, stages: Stages) -> Candidate[probe.Answers]:
        if model.decoder.sharded:
            stages = stages._replace(forward=no_leaving()(stages.forward))
        seconds = partial(steps.seconds, partial(run, stages))

        def result() -> probe.Answers:
            answers = steps.answers(partial(run, stages))
            errors.append(probe.first_error(answers))
            return answers

        if not model.decoder.sharded:
            return Candidate(name, result, seconds)
        # Ranks must run the same steps, whatever their tuners remember or find.
        with no_leaving():
            answers, least_s = result(), min(seconds() for _ in range(ROUNDS))
        return Candidate(name, lambda: answers, lambda: least_s)

    winner = tuner.choose(
        f"steps of {steps.streams} streams of model {model.fingerprint}",
        candidate(FORWARD, forward),
        [candidate(WHOLE, whole)],
        probe.same_bits if exact else probe.close,
        required=True,  # It takes a moment, and a loss to a busy card should not be remembered.
    )
    if winner != WHOLE:
        raise _Declined(next(filter(None, errors), "they did not both agree and prove faster"))


def _capture(
    model: LoadedModel, grammars: Grammars, max_seqs: int, forward: Stages, ranks: Lockstep
) -> Stages:
    spec, eager = model.decoder.spec, forward.sampler
    assert isinstance(eager, TritonSampler)
    tables = ResidentTables(model.cache, max_seqs, model.context_len, SPAN_STEP)
    histories = Histories(max_seqs, model.context_len)
    drafted_rows = min(_ROWS_PER_SEQUENCE * max_seqs, _MOST_DRAFTED_ROWS, model.step_tokens)
    graphs = Graphs(model, max(max_seqs, drafted_rows), tables.empty(), ranks.capturing)
    sizes = buckets(len(eager.logits))
    return Stages(
        Batcher(spec, model.cache, model.context_len, tables),
        graphs.forward,
        PickPlanner(model.card.vocab_size, max_seqs, grammars, histories),
        GraphSampler(eager, model.decoder.head, spec.hidden_size, sizes, histories.size),
    )
