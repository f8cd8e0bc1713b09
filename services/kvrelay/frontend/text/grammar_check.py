"""Compile each new grammar in a child process, before any worker sees it.

llguidance cannot be interrupted. A short regex can take it minutes, and a long chain of `$ref`s
overflows its stack, which ends the process. The child has a clock and a quarter of a worker's
stack, so what it survives is safe for workers. It runs this file as a script, to start quickly.
"""

import contextlib
import hashlib
import json
import random
import re
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

MAX_COMPILE_S = 0.4
"""Of CPU time. A worker compiles before it takes a room, which after 1.5 s would count as lost."""
_STACK_BYTES = 2**21
_MAX_VERDICTS = 4096
_MAX_VERDICT_CHARS = 2048
_WALK_BYTES = 192
_REPEATED_GROUP = re.compile(r"\)[{*+]")
_PATTERN = re.compile(r'"pattern":("(?:[^"\\]++|\\.)*+")')
_TOO_AMBIGUOUS = "it is too complex: a regex can match the same text in too many ways"

_Child = subprocess.Popen[bytes]


class GrammarChecker:
    """Any thread may call `problem`. Each that does so at once gets a child, which is kept."""

    def __init__(self, markers: Iterable[str]) -> None:
        """`markers` are the tokens that a grammar may name."""
        self._command = [sys.executable, "-P", __file__, *sorted(markers)]
        self._lock = threading.Lock()
        self._verdicts: dict[bytes, str] = {}
        self._idle: list[_Child] = []
        weakref.finalize(self, _close, self._idle)

    def problem(self, grammar: str) -> str:
        """Why the grammar cannot be used, or the empty string. It blocks."""
        # The child's vocabulary lacks the model's ids, and any token compiles alike.
        grammar = re.sub(r"<\[\d+\]>", "<[255]>", grammar)
        line = json.dumps(grammar).encode() + b"\n"
        key = hashlib.sha256(line).digest()
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._ask(line)
            with self._lock:
                if len(self._verdicts) >= _MAX_VERDICTS:
                    del self._verdicts[next(iter(self._verdicts))]
                self._verdicts[key] = verdict
        return verdict

    def _ask(self, line: bytes) -> str:
        with self._lock:
            child = self._idle.pop() if self._idle else None
        if child is not None and child.poll() is not None:
            _close([child])
            child = None
        # In a session of its own it misses Ctrl-C. It ends with its input, however we end.
        pipe = subprocess.PIPE
        child = child or subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, start_new_session=True
        )
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(line)
            child.stdin.flush()
        if reply := child.stdout.readline():
            with self._lock:
                self._idle.append(child)
            return str(json.loads(reply))
        _close([child])
        if child.returncode == -signal.SIGPROF:
            return f"it is too complex: compiling it takes over {MAX_COMPILE_S} s"
        if child.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
            return "it is too complex: it is nested, or refers to itself, too deeply"
        raise RuntimeError(f"the process that tries grammars ended with status {child.returncode}")


def _close(children: list[_Child]) -> None:
    for child in children:
        child.kill()
        child.communicate()


class ByteVocabulary:
    """A vocabulary of single bytes, an EOS and the markers. Compiling does not depend on it."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, markers: Sequence[str]) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [name.encode() for name in ("<eos>", *markers)]
        self.special_token_ids = list(range(256, len(self.tokens)))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _serve() -> None:
    tokenizer = LLTokenizer(TokenizerWrapper(ByteVocabulary(sys.argv[1:])))
    limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
    start = partial(LLMatcher, tokenizer, log_level=0, limits=limits)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)
        matcher = start(grammar := json.loads(line))
        matcher.compute_bitmask()
        if not (problem := matcher.get_error()):
            signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)
            # A walk through the whole grammar would seldom reach a property's pattern.
            patterns = filter(_REPEATED_GROUP.search, dict.fromkeys(_PATTERN.findall(grammar)))
            alone = (start(f'start: %json {{"type":"string","pattern":{p}}}') for p in patterns)
            if _runs_out(matcher) or any(map(_runs_out, alone)):
                problem = _TOO_AMBIGUOUS
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(problem[:_MAX_VERDICT_CHARS]), flush=True)


def _runs_out(matcher: LLMatcher) -> bool:
    """Whether writing some text exhausts llguidance, which builds a regex's states as it goes."""
    generator = random.Random(0)
    for _ in range(0 if matcher.is_error() else _WALK_BYTES):
        biases = matcher.compute_logit_bias()
        allowed = [byte for byte in range(256) if biases[byte]]
        if not (allowed and matcher.consume_token(generator.choice(allowed))):
            return matcher.get_error().startswith(("lexer error", "Too many items"))
    return False


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
