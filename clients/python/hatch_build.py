"""Generates `sidework.v1` and `sidework.errors` from the server's own definitions."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        # A source archive has no proto folder, and carries the generated code instead.
        if not (root / "PKG-INFO").exists():
            write_stubs(root.parents[1] / "proto", root / "src")
            write_errors(root.parents[1] / "proto", root / "src")


def write_stubs(proto: Path, src: Path) -> None:
    shutil.rmtree(src / "sidework/v1", ignore_errors=True)
    outputs = [f"--{plugin}_out={src}" for plugin in ("python", "grpc_python", "mypy", "mypy_grpc")]
    with tempfile.NamedTemporaryFile() as descriptors:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto}", f"--descriptor_set_out={descriptors.name}"]
        subprocess.run([*protoc, *outputs, *sorted(proto.glob("sidework/v1/*.proto"))], check=True)
        files = FileDescriptorSet.FromString(Path(descriptors.name).read_bytes()).file
    lines = ['"""Generated: every message, enum and stub of the public API."""']
    for file in files:
        module = Path(file.name).stem
        values = [value for enum in file.enum_type for value in enum.value]
        for item in [*file.message_type, *file.enum_type, *values]:
            lines.append(f"from .{module}_pb2 import {item.name} as {item.name}")
        for service in file.service:
            lines.append(f"from .{module}_pb2_grpc import {service.name}Stub as {service.name}Stub")
    (src / "sidework/v1/__init__.py").write_text("\n".join(lines) + "\n")


def write_errors(proto: Path, src: Path) -> None:
    reasons = re.findall(r'^ +(\w+) = "([\w.]+)", (\w+);$', (proto / "src/error.rs").read_text(), re.MULTILINE)
    if not reasons:
        raise RuntimeError("found no reasons in proto/src/error.rs")
    text = '"""Generated: one exception for each reason."""\n\nimport grpc\n\n'
    text += "from ._error import SideworkError as SideworkError\n"
    for name, reason, code in reasons:
        code = re.sub(r"\B(?=[A-Z])", "_", code).upper()
        text += f'\n\nclass {name}Error(SideworkError):\n    reason = "{reason}"\n    code = grpc.StatusCode.{code}\n'
    (src / "sidework/errors.py").write_text(text)
