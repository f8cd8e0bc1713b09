"""Messages as bytes: typed MessagePack, checked as it is read."""

from msgspec import DecodeError, Struct, msgpack

from kvrelay.protocol.messages import PROTOCOL_VERSION, Message, Peer


class BadMessageError(ValueError):
    """The bytes are not a message of this protocol for this process."""


class _Envelope(Struct, frozen=True, array_like=True):
    version: int
    sender: Peer
    recipient: str
    """An instance id, or empty when the sender knows only an address."""
    message: Message


_encoder = msgpack.Encoder()
_decoder = msgpack.Decoder(_Envelope)


def encode(sender: Peer, recipient: str, message: Message) -> bytes:
    return _encoder.encode(_Envelope(PROTOCOL_VERSION, sender, recipient, message))


def decode(data: bytes, own_id: str) -> tuple[Peer, Message]:
    """Return the sender and its message, or raise BadMessageError."""
    try:
        envelope = _decoder.decode(data)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessageError("malformed") from error
    if envelope.version != PROTOCOL_VERSION:
        raise BadMessageError("version")
    if envelope.recipient not in ("", own_id):
        raise BadMessageError("foreign")
    return envelope.sender, envelope.message
