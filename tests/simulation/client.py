"""A listener that compares all that it hears with the reference."""

from kvrelay.state.records import FINAL_STATES
from tests.simulation.model import POISON, reference_answer, reference_scores
from tests.simulation.violation import Violation


class Client:
    def __init__(self, client_id, request, frontend, excused, long_rope_after):
        """`excused` holds the error codes that the scenario may cause through no fault of ours."""
        self.id, self.request, self.frontend = client_id, request, frontend
        self.ending = None
        self.after_end = lambda: None
        self.cached_tokens = {}
        """By prompt."""
        self._long_rope_after = long_rope_after
        self._excused = set(excused)
        if request.leaves_after_s is not None:
            self._excused.add("aborted")
        self._poisoned = any(POISON in prompt.tokens for prompt in request.prompts)
        if self._poisoned:
            self._excused.add("generation_failed")
        self._unopened = set(range(len(request.prompts)))
        self._due = {}
        self.token_times_s = []
        self._open_rooms = set()

    def leave(self):
        self._excused.add("aborted")
        self.frontend.handle(self.frontend.core.release, self.id)

    def on_prompt(self, prompt_index, cached_tokens, scores):
        prompt = self.request.prompts[prompt_index]
        self._require(POISON not in prompt.tokens, "heard of a prompt that failed")
        self._require(prompt_index in self._unopened, "heard of a prompt twice")
        self._require(
            scores == reference_scores(prompt, self._long_rope_after), "got wrong prompt scores"
        )
        self._require(cached_tokens < len(prompt.tokens), "was told that all was cached")
        self._unopened.remove(prompt_index)
        self.cached_tokens[prompt_index] = cached_tokens
        for choice in range(prompt.n):
            self._due[prompt_index, choice] = reference_answer(
                prompt, choice, self._long_rope_after
            )

    def on_token(self, prompt_index, choice, token, finish):
        due = self._due.get((prompt_index, choice))
        self._require(due and due.pop(0) == (token, finish), "got a token that was not due")
        self.token_times_s.append(self.frontend.now_s)
        if token.id == self.request.stop_at:
            due.clear()
        return token.id == self.request.stop_at

    def on_drafts(self, accepted, rejected):
        self._require(accepted in (0, 1) and rejected >= 0, "was told of impossible drafts")

    def on_end(self, error):
        if error:
            self._require(error.code in self._excused, f"got the error: {error.message}")
        else:
            self._require(not self._poisoned, "succeeded with a poisoned prompt")
            self._require(not self._unopened and not any(self._due.values()), "ended early")
        self.ending = error.code if error else "done"
        self.after_end()

    def on_room_event(self, event):
        if (event.room in self._open_rooms) == (event.state == "queued"):
            raise Violation(f"a room of request {self.id} became {event.state} out of turn")
        self._open_rooms.add(event.room)
        if event.state in FINAL_STATES or event.state in ("retried", "rerouted"):
            self._open_rooms.remove(event.room)

    def on_record(self, record):
        finals = [part.state in FINAL_STATES for part in record.subrequests]
        if all(finals) != (self.ending is not None) or all(finals) != (
            record.state in FINAL_STATES
        ):
            raise Violation(f"request {self.id} is {self.ending or 'open'}, unlike {record}")
        if self.ending and self._open_rooms:
            raise Violation(f"request {self.id} has ended with rooms open")

    def _require(self, condition, complaint):
        if self.ending:
            raise Violation(f"request {self.id} heard more after its end")
        if not condition:
            raise Violation(f"request {self.id} {complaint}")
