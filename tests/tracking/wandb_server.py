"""A stand-in for W&B's server, on loopback, with as much of its protocol as the client needs."""

import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

HISTORY = "wandb-history.jsonl"


@dataclass
class Run:
    details: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    endings: list = field(default_factory=list)
    """"preempting", and exit codes."""

    @property
    def history(self):
        return [json.loads(line) for line in self.lines]


class StandIn(ThreadingHTTPServer):
    """`outage` is None, a status to answer with, or "silence". With `only`, it hits those paths."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(Run)
        self.outage, self.only, self.refused = None, "", 0
        self.closed = threading.Event()
        self.sweep, self.trials = "", []
        """A sweep's file, and the id and values of each trial that is yet to be handed out."""

    def variables(self):
        """Those that point the client here, and keep it from contacting anything else."""
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_MODE": "online",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB__DISABLE_MACHINE_INFO": "true",
            "WANDB__DISABLE_STATS": "true",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "0.2",
            "WANDB__FILE_STREAM_RETRY_WAIT_MAX_SECONDS": "2",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def handle_error(self, request, client_address):
        """Clients get killed here."""

    def stream(self, project, name, body):
        run = self.runs[project, name]
        if chunk := body.get("files", {}).get(HISTORY):
            # Lines go where the client says, so a request that it repeats adds nothing.
            start = chunk["offset"]
            run.lines[start : start + len(chunk["content"])] = chunk["content"]
        run.endings += ["preempting"] * bool(body.get("preempting"))
        run.endings += [body["exitcode"]] if body.get("complete") else []
        return {"exitcode": None, "limits": {}}

    def answer(self, query, given):
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": self.upsert(given), "inserted": True}}
        if "RunResumeStatus" in query:
            return {"model": {"bucket": self.status(given["project"], given["name"])}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        if "SweepWithRuns" in query:
            sweep = {"id": "1", "name": given["sweep"], "config": self.sweep, "runs": {"edges": []}}
            return {"project": {"sweep": sweep}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "1"}}}
        if "agentHeartbeat" in query:
            is_busy = any(json.loads(given["runState"]).values())
            commands = [] if is_busy or not self.trials else [self.command(*self.trials.pop(0))]
            return {"agentHeartbeat": {"agent": {"id": "1"}, "commands": json.dumps(commands)}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team", "username": "me", "flags": "{}"}}
        return {"project": None, "serverInfo": {"features": []}}

    def command(self, run_id, values):
        arguments = {key: {"value": value} for key, value in values.items()}
        program = yaml.safe_load(self.sweep)["program"]
        return {"type": "run", "run_id": run_id, "program": program, "args": arguments}

    def upsert(self, given):
        project, name = (
            given["id"].split("|") if given.get("id") else (given["project"], given["name"])
        )
        details = self.runs[project, name].details
        details |= {key: value for key, value in given.items() if value is not None}
        owner = {"id": "1", "name": details.get("entity") or "team"}
        return {
            "id": f"{project}|{name}",
            "name": name,
            "displayName": details.get("displayName"),
            "project": {"id": "1", "name": project, "entity": owner},
        }

    def status(self, project, name):
        if (run := self.runs.get((project, name))) is None:
            return None
        return {
            "id": f"{project}|{name}",
            "name": name,
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps(run.lines[-1:]),
            "summaryMetrics": run.lines[-1] if run.lines else "{}",
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (outage := server.outage) and server.only in self.path:
            server.refused += 1
            return server.closed.wait() if outage == "silence" else self.reply({}, outage)
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path == "/graphql":
            asked = json.loads(body)
            return self.reply({"data": server.answer(asked["query"], asked.get("variables"))})
        if stream := re.fullmatch(r"/files/[^/]+/([^/]+)/([^/]+)/file_stream", self.path):
            return self.reply(server.stream(*stream.groups(), json.loads(body)))
        return self.reply({})

    do_PUT = do_GET = do_POST

    def reply(self, answer, status=200):
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
