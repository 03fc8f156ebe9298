"""The Hub with Xet storage, for the real `hf_xet`.

A client cuts a file into chunks and uploads them in xorbs. A shard then lists the chunks of each file.
"""

import hashlib
import itertools
import struct
import time

import pyarrow as pa

from tests.loopback.hub import Hub, refusal
from tests.loopback.server import Reply

_ENTRY = 48  # bytes in a shard's header, and in each of its entries
_RAW, _GROUPED_LZ4 = 0, 2  # how a chunk is compressed; 1 is plain LZ4


class XetHub(Hub):
    # Shared by all tests, as a client remembers what it has uploaded and does not send it again.
    xorbs = {}  # hash: chunks, as they were sent
    files = {}  # SHA-256: (hash, chunks)

    def route(self, call):
        if not call.path.startswith("/xet/"):
            return super().route(call)
        name = call.path.rpartition("/")[2]
        if call.path.startswith("/xet/v1/xorbs/"):
            self.xorbs[name] = list(_chunks(call.body))
            return Reply({"was_inserted": True})
        if call.path == "/xet/v1/shards":
            self.register(call.body)
            return Reply({"result": 1})
        if call.path.startswith("/xet/v1/reconstructions/"):
            return self.reconstruction(name, call.headers.get("range", "bytes=0-"))
        if call.path.startswith("/xet/content/"):
            return Reply(b"".join(self.chunks_of(name)), 206)
        return refusal(404, "Not found")  # a chunk to deduplicate against, or a newer route that has a fallback

    def do_xet_read_token(self, call, repo):
        url, expiry = f"{self.url}/xet", int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "loopback", "X-Xet-Token-Expiration": expiry}
        return Reply({"casUrl": url, "accessToken": "loopback", "exp": expiry}, headers=headers)

    do_xet_write_token = do_xet_read_token

    def read_resolve(self, call, repo, revision, name):
        reply = super().read_resolve(call, repo, revision, name)
        if stored := self.files.get(hashlib.sha256(repo.commits[revision].get(name, b"")).hexdigest()):
            kind = next(kind for (kind, _), other in self.repos.items() if other is repo)
            route = f"{self.url}/api/{kind}s/{repo.id}/xet-read-token/{revision}"
            reply.headers |= {"X-Xet-Hash": stored[0], "X-Xet-Refresh-Route": route}
        return reply

    def register(self, shard):
        entries = (shard[start : start + _ENTRY] for start in range(_ENTRY, len(shard), _ENTRY))
        while (header := next(entries))[:32] != b"\xff" * 32:
            flags, count = struct.unpack_from("<II", header, 32)
            chunks = []
            for entry in itertools.islice(entries, count):
                chunks += self.xorbs[_hex(entry)][slice(*struct.unpack_from("<II", entry, 40))]
            for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):  # proofs of the ranges, and the SHA-256
                next(entries)
            content = b"".join(map(_unpack, chunks))
            digest = hashlib.sha256(content).hexdigest()
            self.blobs[digest], self.files[digest] = content, (_hex(header), chunks)

    def chunks_of(self, name):
        return next(chunks for known, chunks in self.files.values() if known == name)

    def reconstruction(self, name, span):
        """The whole file as one xorb, which is enough for files below a client's first range."""
        if not span.startswith("bytes=0-"):
            return refusal(416, "Past the end")
        chunks = self.chunks_of(name)
        every, size = {"start": 0, "end": len(chunks)}, sum(len(_unpack(chunk)) for chunk in chunks)
        sent = {"start": 0, "end": sum(map(len, chunks)) - 1}
        return Reply(
            {
                "offset_into_first_range": 0,
                "terms": [{"hash": name, "unpacked_length": size, "range": every}],
                "fetch_info": {name: [{"range": every, "url": f"{self.url}/xet/content/{name}", "url_range": sent}]},
            }
        )


def _hex(entry):
    return "".join(f"{word:016x}" for word in struct.unpack_from("<4Q", entry))


def _chunks(xorb):
    """Each starts with a version, its size, its compression, and its size when unpacked."""
    start = 0
    while start < len(xorb) and xorb[start] == 0:
        end = start + 8 + int.from_bytes(xorb[start + 1 : start + 4], "little")
        yield xorb[start:end]
        start = end


def _unpack(chunk):
    compression, size = chunk[4], int.from_bytes(chunk[5:8], "little")
    data = chunk[8:] if compression == _RAW else pa.decompress(chunk[8:], size, "lz4", asbytes=True)
    if compression != _GROUPED_LZ4:
        return data
    content, start = bytearray(size), 0
    for group in range(4):  # every fourth byte, so that the exponents of floats lie together
        end = start + len(range(group, size, 4))
        content[group::4], start = data[start:end], end
    return bytes(content)
