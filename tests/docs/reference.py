#!/usr/bin/env -S python3 -B
"""Writes docs/api.md from the comments in proto/sidework/v1. buf must be on PATH."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/api.md"
# The services that a host meets first. The others follow by name.
FIRST = ["SessionService", "ToolService", "TaskService"]
# The lists of descriptor.proto by their field numbers, which is how a comment names its place.
LISTS = {
    "file": {4: "messageType", 5: "enumType", 6: "service"},
    "messageType": {2: "field", 3: "nestedType"},
    "enumType": {2: "value"},
    "service": {2: "method"},
}
INTRODUCTION = """\
# API reference

The gRPC package `sidework.v1`. `tests/docs/reference.py` writes this page from [the protos](../proto/sidework/v1).
[Building a host](hosts.md) says how to connect and when to repeat a call, and [Errors](errors.md) lists the reasons.

Every request has a string `session_id`, and empty means `default`; it is shown only where there is more to say.
`Duration`, `Timestamp`, `Struct` and `Value` are those of `google.protobuf`."""


def load() -> list[Json]:
    """The files' descriptors, in which each commented item has been given a `comment`."""
    build = ["buf", "build", "proto", "--path", "proto/sidework/v1", "--exclude-imports", "--output", "-#format=json"]
    files: list[Json] = json.loads(subprocess.check_output(build, cwd=ROOT))["file"]
    for file in files:
        for location in file["sourceCodeInfo"]["location"]:
            if comment := location.get("leadingComments", "") + location.get("trailingComments", ""):
                item_at(file, "file", location["path"])["comment"] = " ".join(comment.split())
    return files


def item_at(item: Json, kind: str, path: list[int]) -> Json:
    if not path:
        return item
    inner = LISTS.get(kind, {}).get(path[0])
    return item_at(item[inner][path[1]], inner, path[2:]) if inner else {}


def short(type_name: str) -> str:
    return type_name.rpartition(".")[2]


def link(name: str) -> str:
    return f"[{name}](#{name.lower()})"


def type_of(field: Json, message: Json) -> str:
    full = field.get("typeName", "")
    for nested in message.get("nestedType", []):
        if nested["name"] == short(full) and nested.get("options", {}).get("mapEntry"):
            return "map of " + " to ".join(type_of(part, nested) for part in nested["field"])
    name: str = short(full) or field["type"].removeprefix("TYPE_").lower()
    name = link(name) if full.startswith(".sidework.") else name
    if field["label"] == "LABEL_REPEATED":
        return f"repeated {name}"
    if field.get("proto3Optional"):
        return f"optional {name}"
    if "oneofIndex" in field:
        return f"{name}, one of `{message['oneofDecl'][field['oneofIndex']]['name']}`"
    return name


def listing(title: str, columns: list[str], rows: list[list[str]]) -> str:
    """A table, or one line if its last column, the comments, would be empty."""
    if not any(row[-1] for row in rows):
        return f"{title}: {', '.join(' '.join(row).strip() for row in rows) or 'no fields'}."
    lines = [[title, *columns], ["---"] * len(rows[0]), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def describe_message(title: str, message: Json) -> Iterator[str]:
    fields = message.get("field", [])
    if title == "Request":
        fields = [field for field in fields if field["name"] != "session_id" or "comment" in field]
    rows = [[f"`{field['name']}`", type_of(field, message), field.get("comment", "")] for field in fields]
    yield message.get("comment", "")
    yield listing(title, ["Type", "Meaning"], rows)


def describe_enum(enum: Json) -> Iterator[str]:
    yield enum.get("comment", "")
    yield listing("Values", ["Meaning"], [[f"`{value['name']}`", value.get("comment", "")] for value in enum["value"]])


def paragraphs(files: list[Json]) -> Iterator[str]:
    def by_name(kind: str) -> dict[str, Json]:
        return {item["name"]: item for file in files for item in file.get(kind, [])}

    services, messages, enums = by_name("service"), by_name("messageType"), by_name("enumType")
    order = FIRST + sorted(services.keys() - FIRST)
    yield INTRODUCTION
    calls = [[link(name), ", ".join(link(method["name"]) for method in services[name]["method"])] for name in order]
    yield listing("Service", ["Calls"], calls)
    for name in order:
        yield from (f"## {name}", services[name].get("comment", ""))
        for method in services[name]["method"]:
            yield from (f"### {method['name']}", method.get("comment", ""))
            yield from describe_message("Request", messages.pop(short(method["inputType"])))
            response = messages[short(method["outputType"])]
            yield from describe_message("Streamed" if method.get("serverStreaming") else "Response", response)
    # A response is listed again only if a field refers to it.
    responses = {short(method["outputType"]) for service in services.values() for method in service["method"]}
    referred = {short(field.get("typeName", "")) for item in messages.values() for field in item.get("field", [])}
    yield "## Types"
    for name in sorted((messages.keys() - (responses - referred)) | enums.keys()):
        yield f"### {name}"
        yield from describe_enum(enums[name]) if name in enums else describe_message("Fields", messages[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    check = parser.parse_args().check
    text = "\n\n".join(filter(None, paragraphs(load()))) + "\n"
    if not check:
        PAGE.write_text(text, encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != text:
        sys.exit("docs/api.md is stale; run tests/docs/reference.py")


if __name__ == "__main__":
    main()
