"""Keys and certificates on tcp."""

import re
import ssl
import subprocess
from pathlib import Path
from typing import Any

import pytest

import fabricci
from support import LONG, ROOT, in_thread

TCP = "tcp://127.0.0.1:0"


def connect(client: dict[str, Any], server: dict[str, Any]) -> tuple[bool, list[fabricci.Identity | None]]:
    """Gives whether the connection was encrypted, and the identities of the request and the two ends."""
    with fabricci.Endpoint(TCP, **server) as listener, fabricci.Endpoint(TCP, **client) as dialler:
        connecting = in_thread(lambda: dialler.connect(listener.uri))
        request = listener.next_request(LONG)
        theirs, ours = request.accept(), connecting.result()
        ours.send(b"in")
        assert theirs.recv(LONG) == b"in"
        assert ours.is_encrypted == theirs.is_encrypted
        return ours.is_encrypted, [request.peer_identity, theirs.peer_identity, ours.peer_identity]


def test_a_key_encrypts_unless_both_ends_turn_that_off() -> None:
    off: dict[str, Any] = {"key": b"secret", "encryption": "off"}
    assert connect({"key": b"secret"}, {"key": b"secret", "encryption": "required"}) == (True, [None] * 3)
    assert connect(off, off) == (False, [None] * 3)
    refused = pytest.raises(fabricci.AuthenticationFailed, match="encryption off")
    with fabricci.Endpoint(TCP, key=b"secret") as server, fabricci.Endpoint(TCP, **off) as client, refused:
        client.connect(server.uri)


def test_a_server_admits_its_second_key(tmp_path: Path) -> None:
    (tmp_path / "key").write_text("old\n")
    assert connect({"key": b"old"}, {"key": b"new", "second_key": b"old"})[0]
    assert connect({"key": b"old"}, {"key": b"new", "second_key_file": tmp_path / "key"})[0]


@pytest.mark.parametrize("kind", ["ed25519", "rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-384"])
def test_the_manual_s_certificates_name_the_peer(kind: str, tmp_path: Path) -> None:
    (recipe,) = re.findall(r'```sh\n(new="openssl.*?)```', (ROOT / "docs" / "encryption.md").read_text(), re.S)
    subprocess.run(["sh", "-ec", recipe.replace("ed25519", kind)], cwd=tmp_path, check=True, capture_output=True)
    settings = {"certificates": tuple(tmp_path / name for name in ("store.pem", "store.key", "authority.pem"))}
    certificate = ssl.PEM_cert_to_DER_cert((tmp_path / "store.pem").read_text())
    assert connect(settings, settings) == (True, [fabricci.Identity(("store.example",), certificate)] * 3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"encryption": "yes"}, "use where_possible, required or off"),
        ({"encryption": "required"}, "needs a key or certificates"),
        ({"key": b"a", "second_key": b"b", "second_key_file": "c"}, "but not both"),
        ({"certificates": "all.pem"}, "three paths"),
        ({"certificates": ["chain.pem", "key.pem"]}, "three paths"),
        ({"certificates": ["/no/chain", "/no/key", "/no/authorities"]}, "/no/chain"),
    ],
)
def test_a_wrong_setting_is_named(settings: dict[str, Any], cause: str) -> None:
    with pytest.raises(fabricci.InvalidArgument, match=cause):
        fabricci.Endpoint(TCP, **settings)
