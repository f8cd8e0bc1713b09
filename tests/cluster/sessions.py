"""A session over plain HTTP."""

import copy
import functools

from harness.checkpoints import VOCAB_SIZE
from harness.streams import Stream
from kvrelay.frontend.text.vocabulary import Vocabulary


class Session:
    def __init__(self, endpoint, **options):
        self._endpoint = endpoint
        self.id = endpoint.http.post("/v1/sessions", json=options).raise_for_status().json()["id"]
        self.path = f"/v1/sessions/{self.id}"

    def through(self, endpoint):
        """The same session, reached through another frontend."""
        other = copy.copy(self)
        other._endpoint = endpoint
        return other

    def post(self, **body):
        return self._endpoint.http.post(f"{self.path}/input", json=body)

    def send(self, **body):
        reply = self.post(**body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, **body):
        return Stream(self._endpoint, f"{self.path}/input", **body)

    def get(self):
        return self._endpoint.http.get(self.path)

    def token_ids(self):
        return self.get().raise_for_status().json()["token_ids"]


def error_of(reply, field="code"):
    return reply.status_code, reply.json()["error"][field]


def generated_ids(model_folder, completion):
    """From the names in its logprobs."""
    return list(map(_ids(model_folder).get, completion["choices"][0]["logprobs"]["tokens"]))


@functools.cache
def _ids(model_folder):
    vocabulary = Vocabulary(model_folder / "tokenizer.json", VOCAB_SIZE)
    return {vocabulary.label(token_id): token_id for token_id in range(VOCAB_SIZE)}
