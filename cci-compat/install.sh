#!/bin/sh
# Builds libcci, and installs it with cci.h and cci.pc.
set -eu

usage() {
    echo "usage: cci-compat/install.sh PREFIX [BUILD_DIRECTORY]"
    echo "With a BUILD_DIRECTORY such as target/release, nothing is built. DESTDIR stages the files elsewhere."
}
case "${1:-}" in
-h | --help) usage && exit 0 ;;
'' | -*) usage >&2 && exit 2 ;;
esac
[ $# -le 2 ] || { usage >&2 && exit 2; }

here=$(cd "$(dirname "$0")" && pwd)
prefix=$(realpath -ms -- "$1")
built=${2:-${CARGO_TARGET_DIR:-$here/../target}/release}
[ $# -eq 2 ] || cargo build --release --manifest-path "$here/Cargo.toml" --target-dir "${built%/release}"

root=${DESTDIR:-}$prefix
install -D -m 755 -- "$built/libcci.so" "$root/lib/libcci.so.2"
ln -sf libcci.so.2 "$root/lib/libcci.so"
install -m 644 -- "$built/libcci.a" "$root/lib/libcci.a"
install -D -m 644 -- "$here/include/cci.h" "$root/include/cci.h"
mkdir -p "$root/lib/pkgconfig"

# The version is that of the interface, which is what configure scripts compare.
cat >"$root/lib/pkgconfig/cci.pc" <<PC
prefix=$(printf '%s' "$prefix" | sed 's/[ "'\''#\\]/\\&/g')
libdir=\${prefix}/lib
includedir=\${prefix}/include

Name: cci
Description: The CCI 2 interface on fabricci
Version: 2.2
Cflags: -I\${includedir}
Libs: -L\${libdir} -lcci
Libs.private: -lpthread -ldl -lm
PC
echo "installed libcci under $root"
