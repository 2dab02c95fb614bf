"""An MCP server with awkward tools: a union at a schema's root, an odd parameter, two names that clash, and a list of
over 4 MiB. A call's result is its arguments, and it adds a tool.

With `stateless` it speaks only MCP 2026-07-28, and stays until it gets SIGTERM."""

import json
import signal
import sys
from pathlib import Path

stateless = "stateless" in sys.argv
awkward = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"$.c": {}}}
tools = [
    {"name": "find.it", "description": "First.", "inputSchema": {"type": "object", **awkward}},
    {"name": "find_it", "description": "Second.", "inputSchema": {"type": "object"}},
]
if "wordy" in sys.argv:
    tools.append({"name": "wordy", "description": "x" * 5_000_000, "inputSchema": {"type": "object"}})


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    request = json.loads(line)
    method = request["method"]
    if method == "initialize" and stateless:
        send(id=request["id"], error={"code": -32601, "message": "no such method"})
        continue
    if method == "initialize":
        version = request["params"]["protocolVersion"]
        result = {"protocolVersion": version, "capabilities": {}, "serverInfo": {"name": "odd", "version": "1"}}
    elif method == "server/discover":
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    elif method == "tools/call":
        result = request["params"]["arguments"]
        tools.append({"name": "added", "inputSchema": {"type": "object"}})
        if not stateless:
            send(method="notifications/tools/list_changed")
    else:
        result = {"tools": tools}
    if stateless:
        result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    if "id" in request:
        send(id=request["id"], result=result)

if stateless:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.sigwait([signal.SIGTERM])
    Path("terminated").touch()
