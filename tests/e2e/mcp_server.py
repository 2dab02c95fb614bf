"""An MCP server with awkward tools: a union at a schema's root, two names that clash, and a list of over 4 MiB.
A call's result is its arguments."""

import json
import sys

union = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
tools = [
    {"name": "find.it", "description": "First.", "inputSchema": {"type": "object", **union}},
    {"name": "find_it", "description": "Second.", "inputSchema": {"type": "object"}},
    {"name": "wordy", "description": "x" * 5_000_000, "inputSchema": {"type": "object"}},
]
for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "initialize":
        version = request["params"]["protocolVersion"]
        result = {"protocolVersion": version, "capabilities": {}, "serverInfo": {"name": "odd", "version": "1"}}
    elif request["method"] == "tools/call":
        result = request["params"]["arguments"]
    else:
        result = {"tools": tools}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
