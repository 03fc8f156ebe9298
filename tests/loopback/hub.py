"""As much of the Hub's API as huggingface_hub, datasets and transformers use here."""

import base64
import hashlib
import json
import re
import threading
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qs

import yaml

from tests.loopback.server import Reply, Server

OWNER_TOKEN = "hf_" + "loopbackowner" * 2
READ_TOKEN = "hf_" + "loopbackreader" * 2
STRANGER_TOKEN = "hf_" + "loopbackstranger" * 2
LOGIN_TOKEN = "hf_oauth_" + "loopbackowner" * 2  # as `hf auth login` stores one
ACCOUNTS = {OWNER_TOKEN: ("owner", True), READ_TOKEN: ("owner", False), STRANGER_TOKEN: ("stranger", True)}
ACCOUNTS[LOGIN_TOKEN] = ("owner", True)
_DATE = "2026-01-01T00:00:00.000Z"


@dataclass
class Repo:
    id: str
    private: bool = False
    commits: dict = field(default_factory=dict)  # files by sha, oldest first
    variables: dict = field(default_factory=dict)
    secrets: dict = field(default_factory=dict)
    hardware: str | None = None
    modified: str = _DATE

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[uuid.uuid4().hex + "0" * 8] = files
        self.modified = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    @property
    def card(self):
        found = re.match(rb"---\n(.*?)\n---", self.files.get("README.md", b""), re.DOTALL)
        return yaml.safe_load(found[1]) if found else {}


@dataclass
class Fault:
    pattern: str  # against "METHOD path"
    status: int
    times: float = 1
    lands: bool = False  # the request takes effect, and only its reply is lost


def refusal(status, message, code=None):
    return Reply({"error": message}, status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}))


def is_lfs(name):
    return name.endswith((".safetensors", ".parquet"))


def sibling(name, data):
    listed = {"rfilename": name, "size": len(data)}
    if is_lfs(name):  # git holds only a pointer to it
        pointer = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
        return listed | {"blobId": "0" * 40, "lfs": pointer}
    return listed | {"blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}


class Hub(Server):
    def __init__(self):
        self.lock = threading.RLock()
        self.reset()
        super().__init__()

    def reset(self):
        self.repos, self.blobs, self.faults, self.calls, self.served = {}, {}, [], [], []
        self.may_host_zerogpu = True
        self.roles, self.sign_ins, self.id_token_has_orgs = {}, {}, True  # roles by user, then by organisation
        self.on_call = lambda call: None

    def add(self, repo_id, files, kind="model", private=False):
        repo = self.repos[kind, repo_id] = Repo(repo_id, private)
        repo.commit({".gitattributes": b""} | files)
        return repo

    def model(self, repo_id):
        return self.repos["model", repo_id]

    def private(self, repo_id):
        """The private repo of the run in a model repo."""
        [repo] = [repo for (kind, name), repo in self.repos.items() if name.startswith(f"{repo_id}-private-")]
        return repo

    def answer(self, call):
        self.on_call(call)
        with self.lock:
            line = f"{call.method} {call.path}"
            self.calls.append(line)
            fault = next((f for f in self.faults if f.times > 0 and re.search(f.pattern, line)), None)
            if fault is None:
                return self.route(call)
            fault.times -= 1
            if fault.lands:
                self.route(call)
            return refusal(fault.status, "A staged fault")

    def route(self, call):
        path = call.path
        token = call.headers.get("authorization", "").removeprefix("Bearer ")
        user, writes = ACCOUNTS.get(token, (None, False))
        if path == "/api/whoami-v2":
            return self.whoami(token, user)
        if path.startswith(("/.well-known/", "/oauth/")):
            return self.openid(call)
        if path == "/api/validate-yaml":
            return Reply({})
        if path == "/api/repos/create":
            return self.create(call.json, user if writes else None)
        if path == "/api/repos/delete":
            return self.delete(call.json, user if writes else None)
        if path == "/api/models":
            mine = [r for (kind, name), r in self.repos.items() if name.startswith(call.query["author"] + "/")]
            return Reply([{"id": r.id} for r in mine if call.query["filter"] in r.card.get("tags", ())])
        if path.startswith("/lfs/"):
            self.blobs[hashlib.sha256(call.body).hexdigest()] = call.body
            return Reply()

        found = re.fullmatch(r"(?:/api)?(?:/(model|dataset|space)s)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)/?(.*))?", path)
        kind, name, action, rest = found.groups() if found else [None] * 4
        repo = self.repos.get((kind or "model", name))
        if repo is None or (repo.private and user != name.split("/")[0]):
            return refusal(404, "Repository not found", "RepoNotFound")
        is_write = (call.method == "POST" and action != "paths-info") or rest == "write"
        if is_write and not (writes and user == name.split("/")[0]):
            return refusal(403, "You have read access but not the required permissions")
        if action in (None, "revision", "resolve", "tree", "paths-info"):
            revision, _, inner = (rest or "main").partition("/")
            revision = repo.head if revision == "main" else revision
            if revision not in repo.commits:
                return refusal(404, "Revision not found", "RevisionNotFound")
            return getattr(self, "read_" + (action or "revision").replace("-", "_"))(call, repo, revision, inner)
        return getattr(self, "do_" + action.replace("-", "_"))(call, repo)

    def whoami(self, token, user):
        if token in self.sign_ins:
            user = self.sign_ins[token]["user"]
        if user is None:
            return refusal(401, "Invalid user token")
        auth = {"type": "access_token" if token in ACCOUNTS and token != LOGIN_TOKEN else "app_token_as_user"}
        return Reply({"name": user, "orgs": self.orgs(token, "name") if token in self.sign_ins else [], "auth": auth})

    def authorize(self, user, asked):
        """`user` agrees to an app's request. Returns the code, which here is the access token too."""
        code = f"hf_oauth_{uuid.uuid4().hex}"
        self.sign_ins[code] = asked | {"user": user}
        return code

    def orgs(self, token, name_key):
        sign_in = self.sign_ins[token]
        tells_roles = "read-memberships" in sign_in["scope"].split()
        roles = self.roles.get(sign_in["user"], {})
        return [{name_key: org} | ({"roleInOrg": role} if tells_roles else {}) for org, role in roles.items()]

    def openid(self, call):
        from joserfc import jwk, jwt  # comes with gradio[oauth], which the GPU tests must not need

        key = jwk.OctKey.import_key("loopback" * 4, {"kid": "only"})
        if call.path == "/.well-known/openid-configuration":
            endpoints = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "jwks"}
            about = {"issuer": self.url, "id_token_signing_alg_values_supported": ["HS256"]}
            return Reply(about | {name: f"{self.url}/oauth/{path}" for name, path in endpoints.items()})
        if call.path == "/oauth/jwks":
            return Reply({"keys": [key.as_dict()]})
        code = parse_qs(call.body.decode())["code"][0]
        sign_in, now = self.sign_ins[code], int(time.time())
        claims = dict.fromkeys(("sub", "name", "preferred_username"), sign_in["user"]) | {"profile": "", "picture": ""}
        claims |= {
            "iss": self.url,
            "aud": sign_in["client_id"],
            "nonce": sign_in["nonce"],
            "iat": now,
            "exp": now + 3600,
        }
        claims |= {"orgs": self.orgs(code, "preferred_username")} if self.id_token_has_orgs else {}
        granted = {"access_token": code, "token_type": "bearer", "expires_in": 3600, "scope": sign_in["scope"]}
        return Reply(granted | {"id_token": jwt.encode({"alg": "HS256", "kid": "only"}, claims, key)})

    def create(self, wish, writer):
        name, kind = f"{wish['organization']}/{wish['name']}", wish.get("type") or "model"
        if writer != wish["organization"]:
            return refusal(403, "You don't have the rights to create a repo under this namespace")
        if (kind, name) in self.repos:
            return refusal(409, "You already created this repo")
        if wish.get("hardware") and not self.may_host_zerogpu:
            return refusal(402, "Hosting ZeroGPU needs a verified account")
        repo = self.add(name, {}, kind, bool(wish.get("private") or wish.get("visibility") == "private"))
        repo.hardware = wish.get("hardware")
        return Reply({"url": f"{self.url}/{'' if kind == 'model' else kind + 's/'}{name}"})

    def delete(self, wish, writer):
        if writer != wish["organization"]:
            return refusal(403, "You don't have the rights to delete this repo")
        del self.repos[wish.get("type") or "model", f"{wish['organization']}/{wish['name']}"]
        return Reply()

    def read_revision(self, call, repo, revision, _):
        siblings = [sibling(name, data) for name, data in repo.commits[revision].items()]
        about = {"id": repo.id, "sha": revision, "private": repo.private, "lastModified": repo.modified}
        return Reply(about | {"siblings": siblings, "cardData": repo.card})

    def read_resolve(self, call, repo, revision, name):
        data = repo.commits[revision].get(name)
        if data is None:
            reply = refusal(404, "Entry not found", "EntryNotFound")
            return Reply(reply.body, 404, reply.headers | {"X-Repo-Commit": revision})
        status, headers = 200, {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", call.headers.get("range", "")):
            start, end = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(data)}"
            status, data = 206, data[start : end + 1]
        if call.method == "GET":
            self.served.append((repo.id, name, len(data)))
        return Reply(data, status, headers)

    def entries(self, repo, revision):
        files = repo.commits[revision]
        folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        return [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)] + [
            {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
        ]

    def read_tree(self, call, repo, revision, folder):
        prefix, is_deep = folder + "/" if folder else "", call.query.get("recursive", "").lower() == "true"
        inside = [entry for entry in self.entries(repo, revision) if entry["path"].startswith(prefix)]
        if not inside:
            return refusal(404, "Entry not found", "EntryNotFound")
        return Reply([entry for entry in inside if is_deep or "/" not in entry["path"].removeprefix(prefix)])

    def read_paths_info(self, call, repo, revision, _):
        paths = call.json["paths"] if call.body.startswith(b"{") else parse_qs(call.body.decode())["paths"]
        return Reply([entry for entry in self.entries(repo, revision) if entry["path"] in paths])

    def do_auth_check(self, call, repo):
        return Reply()

    def do_preupload(self, call, repo):
        def mode(name):
            return "lfs" if is_lfs(name) else "regular"

        files = [{"path": f["path"], "uploadMode": mode(f["path"]), "shouldIgnore": False} for f in call.json["files"]]
        return Reply({"files": files})

    def do_info(self, call, repo):
        upload = {"actions": {"upload": {"href": f"{self.url}/lfs/"}}}
        objects = [item | ({} if item["oid"] in self.blobs else upload) for item in call.json["objects"]]
        return Reply({"transfer": "basic", "objects": objects})

    def do_commit(self, call, repo):
        files = dict(repo.files)
        for line in map(json.loads, call.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", repo.head) != repo.head:
                return refusal(412, "A commit has happened since")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            if key == "lfsFile":
                files[value["path"]] = self.blobs[value["oid"]]
            if key == "deletedFile":
                del files[value["path"]]
        repo.commit(files)
        return Reply({"commitOid": repo.head, "commitUrl": f"{self.url}/{repo.id}/commit/{repo.head}"})

    def do_commits(self, call, repo):
        about = {"authors": [], "date": _DATE, "title": "", "message": ""}
        return Reply([{"id": sha} | about for sha in reversed(repo.commits)])

    def do_super_squash(self, call, repo):
        files, repo.commits = repo.files, {}
        repo.commit(files)
        return Reply({})

    def do_variables(self, call, repo):
        if call.method == "POST":
            repo.variables[call.json["key"]] = call.json["value"]
        return Reply({key: {"value": value} for key, value in repo.variables.items()})

    def do_secrets(self, call, repo):
        repo.secrets[call.json["key"]] = call.json["value"]
        return Reply({})

    def do_hardware(self, call, repo):
        repo.hardware = call.json["flavor"]
        return self.do_runtime(call, repo)

    def do_runtime(self, call, repo):
        return Reply({"stage": "RUNNING", "hardware": {"current": repo.hardware, "requested": repo.hardware}})
