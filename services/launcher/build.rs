//! Packs the binary's relocations where the C library can read that form. Every start of it walks them all.

use std::{env, process::Command};

fn main() {
    println!("cargo:rerun-if-changed=services/launcher/build.rs");
    let said = Command::new("getconf").arg("GNU_LIBC_VERSION").output().map(|said| said.stdout).unwrap_or_default();
    let minor =
        String::from_utf8_lossy(&said).trim().strip_prefix("glibc 2.").and_then(|minor| minor.parse::<u32>().ok());
    if minor >= Some(36) && env::var("TARGET") == env::var("HOST") {
        println!("cargo:rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}
