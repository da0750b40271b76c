"""When the package loads the libfabric that the wheel carries. The machine's own copy plays that part here."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fabricci
from support import Program, python, source_of


def print_libfabrics(uri: str | None) -> None:
    from pathlib import Path

    try:
        fabricci.Endpoint(uri).close()
    except fabricci.Unavailable as error:
        print(error)
    print(*{line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libfabric" in line})


@pytest.fixture
def bundled(tmp_path: Path) -> Path:
    """A libfabric in a copy of the package."""
    package = shutil.copytree(Path(fabricci.__file__).parent, tmp_path / "fabricci")
    copy = package / "_libfabric/libfabric-fabricci.so.1"
    copy.parent.mkdir(exist_ok=True)
    shutil.copyfile(python(print_libfabrics, "sock://127.0.0.1:0").finish(), copy)
    return copy


def loaded(bundled: Path, uri: str | None, **variables: str) -> str:
    folder = bundled.parents[2]
    source = f"import sys; sys.path.insert(0, {str(folder)!r}); exec({source_of(print_libfabrics, uri)!r})"
    return Program(sys.executable, "-c", source, env={"LD_LIBRARY_PATH": str(folder), **variables}).finish()


def install_old_libfabric(folder: Path) -> Path:
    library = folder / "libfabric.so.1"
    command = ["cc", "-shared", "-Wl,-soname,libfabric.so.1", "-o", str(library), "-xc", "-"]
    subprocess.run(command, input=b"int fi_version(void) { return 1 << 16 | 11; }", check=True)
    return library


def test_the_hosts_libfabric_comes_first(bundled: Path) -> None:
    [library] = loaded(bundled, "sock://127.0.0.1:0").split()
    assert Path(library).name.startswith("libfabric.so.1")


def test_a_host_with_none_gets_the_bundled_one_only_for_a_fabric(bundled: Path, tmp_path: Path) -> None:
    (tmp_path / "libfabric.so.1").touch()
    assert loaded(bundled, "sock://127.0.0.1:0") == str(bundled)
    assert loaded(bundled, "sm://") == ""
    assert loaded(bundled, "tcp://127.0.0.1:0") == ""
    assert loaded(bundled, None, CCI_CTP="sm") == ""


def test_the_bundled_one_replaces_an_old_one(bundled: Path, tmp_path: Path) -> None:
    old = install_old_libfabric(tmp_path)
    assert set(loaded(bundled, "sock://127.0.0.1:0").split()) == {str(old), str(bundled)}


def test_the_bundled_one_stays_out_of_a_program_that_links_an_old_one(bundled: Path, tmp_path: Path) -> None:
    old = install_old_libfabric(tmp_path)
    error, libraries = loaded(bundled, "sock://127.0.0.1:0", LD_PRELOAD=str(old)).splitlines()
    assert "libfabric" in error
    assert libraries == str(old)


def test_a_bundled_one_that_does_not_load_fails_only_the_fabrics(bundled: Path, tmp_path: Path) -> None:
    (tmp_path / "libfabric.so.1").touch()
    bundled.write_bytes(b"")
    assert str(bundled) in loaded(bundled, "sock://127.0.0.1:0")
    assert loaded(bundled, "tcp://127.0.0.1:0") == ""
