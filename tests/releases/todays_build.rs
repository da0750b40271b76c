//! Compiles single programs against today's libraries, as cargo has already built them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, iter};

use crate::history::{CHECKOUT, Release, git};
use crate::programs::start;

/// The crates that the released Rust programs use.
const CRATES: [&str; 5] = ["fabricci", "crc32fast", "crossbeam_channel", "indicatif", "tokio"];

/// The folder of this test's profile, such as `target/debug`.
static PROFILE_FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned());

/// The paths of the built libraries, Rust and C.
static LIBRARIES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let profile = PROFILE_FOLDER.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
    let mut cargo = Command::new(env!("CARGO"));
    // With these options it shares the build of scripts/test. The example brings in the dev-dependencies.
    cargo.args("build --locked --workspace --all-features --lib --example echo_client".split(' '));
    cargo.args(["--message-format=json-render-diagnostics", "--profile"]).arg(profile);
    cargo.arg("--target-dir").arg(PROFILE_FOLDER.parent().unwrap());
    let output = cargo.current_dir(CHECKOUT).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = String::from_utf8(output.stdout).unwrap();
    messages.split('"').filter(|text| text.ends_with(".rlib") || text.ends_with(".so")).map(PathBuf::from).collect()
});

/// Finds `libNAME.EXTENSION` or `libNAME-HASH.EXTENSION`.
fn library(name: &str, extension: &str) -> &'static Path {
    let stem = format!("lib{name}");
    let is_wanted = |path: &&PathBuf| {
        path.extension().unwrap() == extension
            && path.file_stem().unwrap().to_string_lossy().split('-').next() == Some(&stem)
    };
    LIBRARIES.iter().find(is_wanted).unwrap_or_else(|| panic!("cargo built no {stem}.{extension}"))
}

pub fn compile_rust(release: &Release, source: &str) -> PathBuf {
    let manifest = git(&["show", &format!("{}:Cargo.toml", release.commit)]).unwrap();
    let edition = manifest.lines().find_map(|line| line.strip_prefix("edition = ")).unwrap().trim_matches('"');
    let program = release.folder.join(source).with_extension("");
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition", edition, "-Cstrip=debuginfo"]).arg(release.folder.join(source)).arg("-o").arg(&program);
    rustc.arg(format!("-Ldependency={}", PROFILE_FOLDER.join("deps").display()));
    rustc.args(CRATES.map(|name| format!("--extern={name}={}", library(name, "rlib").display())));
    start(&mut rustc).succeeds();
    program
}

/// Compiles with the release's own `cci.h`.
pub fn compile_c(release: &Release, source: &str) -> PathBuf {
    let program = release.folder.join(source).with_extension("");
    let mut cc = Command::new("cc");
    cc.arg("-I").arg(release.folder.join("cci-compat/include")).arg(release.folder.join(source));
    start(cc.arg("-o").arg(&program).arg(library("cci", "so")).arg("-lpthread")).succeeds();
    program
}

/// An `LD_LIBRARY_PATH` on which today's libcci comes first.
pub fn c_library_path() -> OsString {
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::join_paths(iter::once(PROFILE_FOLDER.clone()).chain(env::split_paths(&others))).unwrap()
}
