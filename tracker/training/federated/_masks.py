"""The arithmetic and the cryptography of a secure sum.

Values become fixed point modulo 2^64. Each pair of clients agrees on a secret (X25519, then HKDF)
and expands it with AES-256-CTR; one adds the stream and the other subtracts it, so the masks cancel
in the sum of all uploads and in no smaller sum.

The first client adds one more stream, the lock. The server asks for its key only once every upload
is in. Otherwise an upload that came too late would complete an abandoned sum, and that sum less the
redone one would be the late client's update.
"""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand
from torch import Tensor

from tracker.training.federated._messages import Exchange, Layout, Refusal, Weights
from tracker.training.federated._weights import max_magnitude

#: Values worked on at a time, so that every mask is added while they are still in the cache.
_BLOCK = 16384
_ZEROS = memoryview(bytes(8 * _BLOCK))
_MEANS_PRECISION = 32
_WORD = np.dtype("<i8")

#: A secret, and whether its stream is added (1) or subtracted (-1).
_Term = tuple[bytes, int]
Means = Mapping[str, tuple[float, float]]
MaskedMeans = dict[str, tuple[int, int]]


def fresh_secret() -> bytes:
    return os.urandom(32)  # never from the experiment's seed


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def check_key(key: bytes) -> None:
    """Refuses a point of low order, which would make each of its owner's peers fail instead."""
    try:
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(key))
    except ValueError:
        raise Refusal("error", "its public key is not usable") from None


def limit(precision: int) -> float:
    """Returns the bound on magnitudes, with a margin for rounding in the shares and the values."""
    return math.ldexp(1 - 2**-20, 63 - precision)


@dataclass
class Upload:
    words: Tensor
    means: MaskedMeans
    #: The client keeps this until the server asks. XORed with the client's seal, it gives the lock.
    pad: bytes
    seals: list[bytes]
    digest: bytes | None


def mask(
    private: bytes,
    exchange: Exchange,
    weights: Weights,
    share: float,
    precision: int,
    means: Means,
) -> Upload:
    """Masks ``share`` times the weights, and each mean with its weight."""
    keys, own = exchange.keys, public_key(private)
    if own not in keys or len(set(keys)) != len(keys) or len(keys) < 2:
        raise Refusal("error", "it was asked to mask without its own key or without a peer")
    place = keys.index(own)
    key = X25519PrivateKey.from_private_bytes(private)
    terms = [
        (_agree(key, own, peer, exchange.id), 1 if place < other else -1)
        for other, peer in enumerate(keys)
        if other != place
    ]
    if place == 0:
        pad = lock = fresh_secret()
        seals = [bytes(32), *(_xor(lock, _expand(secret, b"pad")) for secret, _ in terms)]
        digest = hashlib.sha256(lock).digest()
        terms.append((lock, 1))
    else:
        pad, seals, digest = _expand(terms[0][0], b"pad"), [], None
    words = _encode(weights, share, precision)
    _add_streams(words, terms)
    hidden = _mask_means(means, exchange, terms)
    return Upload(torch.from_numpy(words), hidden, pad, seals, digest)


def open_lock(seal: bytes, pad: bytes, digest: bytes) -> bytes:
    lock = _xor(seal, pad)
    if hashlib.sha256(lock).digest() != digest:
        raise Refusal("error", "its pad does not open the sum")
    return lock


class MaskedSum:
    """Owns the server's running sum of masked uploads, whose size does not depend on the clients."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.size = sum(math.prod(shape) for shape, _ in layout.values())
        self._words = np.zeros(self.size, _WORD)
        self._means: MaskedMeans | None = None

    def add(self, words: Tensor, means: MaskedMeans) -> None:
        self._words += words.numpy()
        if self._means is None:
            self._means = means
        else:  # a name's masks cancel only if every client sent it
            self._means = {
                name: (total + means[name][0], weight + means[name][1])
                for name, (total, weight) in self._means.items()
                if name in means
            }

    def reveal(self, lock: bytes, precision: int) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Returns the mean weights in float64 and the mean of each value. It can be called only once."""
        words = self._words
        _add_streams(words, [(lock, -1)])
        values = words.view(np.float64)
        for start in range(0, self.size, _BLOCK):
            values[start : start + _BLOCK] = words[start : start + _BLOCK] * 2.0**-precision
        shapes = {name: shape for name, (shape, _) in self._layout.items()}
        parts = torch.from_numpy(values).split([math.prod(shape) for shape in shapes.values()])
        weights = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        means = {}
        for name, pair in (self._means or {}).items():
            total, weight = (_signed(word) for word in _add_pads(name, pair, [(lock, -1)]))
            if weight > 0:
                means[name] = total / weight
        return weights, means


def _agree(key: X25519PrivateKey, own: bytes, peer: bytes, exchange: bytes) -> bytes:
    shared = key.exchange(X25519PublicKey.from_public_bytes(peer))
    info = b"tracker secure sum 1" + min(own, peer) + max(own, peer)
    return HKDF(SHA256(), 32, salt=exchange, info=info).derive(shared)


def _expand(secret: bytes, purpose: bytes) -> bytes:
    return HKDFExpand(SHA256(), 32, info=purpose).derive(secret)


def _xor(first: bytes, second: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(first, second, strict=True))


def _encode(weights: Weights, share: float, precision: int) -> np.ndarray:
    words = np.empty(sum(tensor.numel() for tensor in weights.values()), _WORD)
    scratch, scale, at = np.empty(_BLOCK), math.ldexp(share, precision), 0
    for name, tensor in weights.items():
        if max_magnitude(name, tensor) >= limit(precision):
            raise Refusal(
                "out_of_range",
                f"its {name!r} is past ±{limit(precision):.3g}; a lower precision widens the range",
            )
        values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).reshape(-1).numpy()
        for start in range(0, len(values), _BLOCK):
            part = values[start : start + _BLOCK]
            scaled = np.multiply(part, scale, out=scratch[: len(part)], dtype=np.float64)
            words[at : at + len(part)] = np.rint(scaled, out=scaled)
            at += len(part)
    return words


def _add_streams(words: np.ndarray, terms: Iterable[_Term]) -> None:
    streams = [
        (
            # A key serves one stream, so the counter may start at zero.
            Cipher(algorithms.AES(_expand(secret, b"weights")), modes.CTR(bytes(16))).encryptor(),
            np.add if sign > 0 else np.subtract,
        )
        for secret, sign in terms
    ]
    buffer = bytearray(8 * _BLOCK + 16)  # update_into wants a cipher block to spare
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        zeros, noise = _ZEROS[: block.nbytes], np.frombuffer(buffer, _WORD, len(block))
        for stream, combine in streams:
            stream.update_into(zeros, buffer)
            combine(block, noise, out=block)


def _mask_means(means: Means, exchange: Exchange, terms: Sequence[_Term]) -> MaskedMeans:
    """A mean that does not fit is left out, and so is missing from the round's means."""
    masked = {}
    for name, (mean, weight) in means.items():
        share = weight / exchange.examples
        if max(abs(mean * share), share) * len(exchange.keys) < limit(_MEANS_PRECISION):
            total, count = (round(math.ldexp(x, _MEANS_PRECISION)) for x in (mean * share, share))
            masked[name] = _add_pads(name, (total, count), terms)
    return masked


def _add_pads(name: str, pair: tuple[int, int], terms: Sequence[_Term]) -> tuple[int, int]:
    first, second = pair
    purpose = b"mean " + hashlib.sha256(name.encode()).digest()
    for secret, sign in terms:
        noise = _expand(secret, purpose)
        first += sign * int.from_bytes(noise[:8])
        second += sign * int.from_bytes(noise[8:16])
    return first % 2**64, second % 2**64


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63
