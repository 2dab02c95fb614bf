"""Finding the server, and what a channel to it needs."""

import os
import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict, TypeVar

import grpc

from ._local import default_state_dir, ensure_server, socket_in
from .errors import InvalidArgumentError

C = TypeVar("C")
_MAX_MESSAGE = 64 << 20


class ConnectOptions(TypedDict, total=False):
    session_id: str
    """For every request that names none. Default: `default`."""
    address: str
    """`host:port`, or `https://host:port` for TLS. Default: `SIDEWORK_ADDR`, and without that the local server."""
    token: str
    """Goes with `address`. Default: `SIDEWORK_TOKEN`."""
    ca: str | os.PathLike[str]
    """A PEM file to trust in place of the system's roots. It turns TLS on for `host:port`. Default: `SIDEWORK_CA`."""
    state_dir: str | os.PathLike[str]
    """The local server's folder. Default: `SIDEWORK_STATE_DIR`, or `sidework` in the user's state folder."""
    program: str | os.PathLike[str] | None
    """What to start if no local server runs; `None` starts nothing. Default: `sidework` on `PATH`."""
    patience: float
    """Seconds that the server may stay away before a call gives up. Default: 30."""


class Target:
    """What a channel needs to reach the server. Making one blocks while a local server starts."""

    def __init__(self, options: ConnectOptions) -> None:
        self.metadata: tuple[tuple[str, str], ...] = ()
        self.options: list[tuple[str, str | int]] = [
            ("grpc.max_receive_message_length", _MAX_MESSAGE),
            # A service is back within a second, while gRPC's own pauses grow to minutes.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 250),
            # The shared pool goes by address, and a descriptor's number may come to mean another folder.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        self.credentials: grpc.ChannelCredentials | None = None
        self._folder: int | None = None
        address = options.get("address") or (None if "state_dir" in options else os.environ.get("SIDEWORK_ADDR"))
        self.local = not address
        if address:
            token = options.get("token", os.environ.get("SIDEWORK_TOKEN", "")).strip()
            if not (token.isascii() and token.isprintable()):
                raise InvalidArgumentError("the token must be plain ASCII")
            self.address = re.sub("^https?://|/$", "", address)
            if "://" in self.address:
                raise InvalidArgumentError(f"{address!r} is not a host:port address")
            ca = options.get("ca") or os.environ.get("SIDEWORK_CA")
            if address.startswith("https://") or (ca and not address.startswith("http://")):
                self.credentials = _credentials(ca)
            self.metadata = (("authorization", f"Bearer {token}"),)
            # Pings find a server that vanished in the middle of a long wait.
            self.options += [("grpc.keepalive_time_ms", 30_000), ("grpc.http2.max_pings_without_data", 0)]
            return
        state_dir = Path(options.get("state_dir") or default_state_dir()).absolute()
        ensure_server(state_dir, options.get("program", "sidework"))
        self._folder = os.open(state_dir, os.O_RDONLY)
        self.address = f"unix:{socket_in(self._folder)}"
        # gRPC would send the escaped path, which the server refuses as an authority.
        self.options.append(("grpc.default_authority", "localhost"))

    def channel(self, plain: Callable[..., C], secure: Callable[..., C]) -> C:
        if self.credentials is None:
            return plain(self.address, self.options)
        return secure(self.address, self.credentials, self.options)

    def close(self) -> None:
        folder, self._folder = self._folder, None
        if folder is not None:
            os.close(folder)


def _credentials(ca: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    # gRPC would prefer the roots that it ships with to the system's.
    path = ca or ssl.get_default_verify_paths().cafile
    if not path:
        return grpc.ssl_channel_credentials()
    try:
        roots = Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the certificate authority: {error}") from error
    if b"-----BEGIN CERTIFICATE-----" not in roots:
        raise InvalidArgumentError(f"{path} holds no PEM certificate")
    return grpc.ssl_channel_credentials(roots)
