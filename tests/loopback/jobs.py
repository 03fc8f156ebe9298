"""The Hub with Jobs, and the bucket through which the real client sends a job its script. No job is run."""

import json

from tests.loopback.server import Reply
from tests.loopback.xet import XetHub, _unpack

CARD = {"type": "gpu", "model": "RTX PRO 6000", "quantity": "1", "vram": "96 GB", "manufacturer": "Nvidia"}
HARDWARE = {"name": "rtx-pro-6000", "prettyName": "RTX PRO 6000", "cpu": "23 vCPU", "ram": "256 GB"}
HARDWARE |= {"accelerator": CARD, "unitCostMicroUSD": 45_833, "unitCostUSD": 0.045833, "unitLabel": "minute"}


class JobsHub(XetHub):
    jobs, bucket = [], {}

    def route(self, call):
        if call.path == "/api/jobs/hardware":
            return Reply([HARDWARE])
        if call.path.startswith("/api/jobs/"):
            self.jobs.append(call.json)
            owner = {"id": "0", "name": "owner", "type": "user"}
            return Reply({"id": str(len(self.jobs)), "owner": owner, "status": {"stage": "SCHEDULING"}})
        if not call.path.startswith("/api/buckets/"):
            return super().route(call)
        if "xet-write-token" in call.path:
            return self.do_xet_write_token(call, None)
        for line in map(json.loads, call.body.splitlines()) if call.path.endswith("/batch") else ():
            self.bucket[line["path"]] = b"".join(map(_unpack, self.chunks_of(line["xetHash"])))
        return Reply({"url": self.url + call.path.removeprefix("/api")})
