"""How the two ends of a connection prove that they share an API key, without sending it.

The caller says `Hello` and gets a `Challenge`. It sends a `Proof` for each of its keys, and the
listener answers with a `Proof` for one that it has too. The caller goes first, so an outsider who
merely connects learns nothing that depends on a key. Servers without a key use the empty one.
"""

import hmac
from secrets import token_bytes

import msgspec

from vllm_cann.config.api_keys import NO_KEY, Secrets
from vllm_cann.transfer.protocol import VERSION, Address, Challenge, Hello, Proof, Refusal

MOST_BYTES = 2**16  # limit on a message from an unauthenticated sender


def _mac(secret: bytes, role: str, challenge: Challenge, nonce: bytes, listener: Address) -> bytes:
    """Compute a proof. It covers the dialled address, so a third party cannot relay it."""
    facts = role, challenge.nonce, nonce, listener
    return hmac.digest(secret, msgspec.msgpack.encode(facts), "sha256")


def _contains(proof: Proof, mac: bytes) -> bool:
    return any(hmac.compare_digest(given, mac) for given in proof.macs)


class Caller:
    """The connecting side of the handshake."""

    def __init__(self, secrets: Secrets, listener: Address, challenge: Challenge) -> None:
        nonce = token_bytes()
        macs = [_mac(secret, "caller", challenge, nonce, listener) for secret in secrets]
        self.proof = Proof(nonce, listener, macs)
        self._answers = [_mac(secret, "listener", challenge, nonce, listener) for secret in secrets]

    def accepts(self, answer: Proof) -> bool:
        return any(_contains(answer, mac) for mac in self._answers)


class Responder:
    """The listening side of the handshake. Its owner must disconnect after a `Refusal`."""

    def __init__(self, secrets: Secrets, address: Address) -> None:
        self._secrets = secrets
        self._address = address
        self._challenge = Challenge(token_bytes())
        self.expected: type[Hello | Proof] | None = Hello  # None once the caller is authenticated

    def reply(self, message: Hello | Proof) -> Challenge | Proof | Refusal:
        if isinstance(message, Proof):
            return self._verify(message)
        if message.version != VERSION:
            return Refusal(
                f"it speaks version {VERSION} of the protocol, not {message.version}. Run one "
                "release of vllm-cann on both sides"
            )
        self.expected = Proof
        return self._challenge

    def _verify(self, proof: Proof) -> Proof | Refusal:
        def mac(secret: bytes, role: str) -> bytes:
            return _mac(secret, role, self._challenge, proof.nonce, proof.listener)

        shared = next((one for one in self._secrets if _contains(proof, mac(one, "caller"))), None)
        if shared is None:
            return Refusal(
                "the two sides share no API key. Give the same --api-key or VLLM_API_KEY to all "
                "servers, and to each of their nodes"
            )
        if shared not in NO_KEY and str(proof.listener).lower() != str(self._address).lower():
            return Refusal(f"it is {self._address}, and must be called by that address")
        self.expected = None
        return Proof(proof.nonce, proof.listener, [mac(shared, "listener")])
