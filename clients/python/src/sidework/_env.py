"""Which variables a command does not inherit. The rule is the server's, in proto/src/env.rs."""

import os
import re

_SECRET_PART = re.compile("SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|APIKEY|ACCESSKEY|PRIVATEKEY")
_SECRET_WORDS = {"KEY", "KEYS", "PASS", "PWD", "PAT", "AUTH", "DSN", "JWT", "COOKIE"}
_HARMLESS = {"PWD", "SSH_AUTH_SOCK"}


def local_env() -> dict[str, str]:
    """This process's environment without sidework's own variables and those that look secret."""
    return {name: value for name, value in os.environ.items() if _is_text(name + value) and not _withheld(name, value)}


def local_umask() -> int | None:
    """`os.umask` reads it only by setting it, which races with other threads."""
    with open("/proc/self/status", "rb") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")), None)


def _is_text(text: str) -> bool:
    # Python keeps bytes that are not UTF-8 as surrogates, which protobuf refuses.
    return not re.search("[\ud800-\udfff]", text)


def _withheld(name: str, value: str) -> bool:
    name = name.upper()
    words = re.split("[_.-]", name)
    secret = bool(_SECRET_PART.search(name)) or any(word.endswith("TOKEN") or word in _SECRET_WORDS for word in words)
    # git fails outright if GIT_CONFIG_COUNT arrives without its GIT_CONFIG_KEY_n.
    harmless = name in _HARMLESS or name.startswith("GIT_CONFIG_KEY_")
    url_user = value.partition("://")[2].partition("/")[0].rpartition("@")[0]
    return (
        name.startswith("SIDEWORK_") or (secret and not harmless) or (":" in url_user and not name.endswith("_PROXY"))
    )
