//! Gives the library its soname, and puts a link of that name beside it.

use std::path::PathBuf;
use std::{env, io, os};

const SONAME: &str = "libcci.so.2";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // Background threads and exit handlers run this code, so `dlclose` must leave it mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    // The loader looks for the soname, so without the link LD_LIBRARY_PATH=target/release would find nothing.
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(build) = out.ancestors().find(|directory| directory.ends_with("build")) {
        match os::unix::fs::symlink("libcci.so", build.with_file_name(SONAME)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                println!("cargo::warning=cannot link {SONAME} to libcci.so: {error}");
            }
            _ => {}
        }
    }
}
