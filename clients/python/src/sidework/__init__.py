"""A client for sidework: `Client` blocks, and `AsyncClient` is the same for asyncio."""

from . import errors, v1
from ._aio import AsyncClient
from ._env import local_env
from ._error import SideworkError
from ._sync import Client

__all__ = ["AsyncClient", "Client", "SideworkError", "errors", "local_env", "v1"]
