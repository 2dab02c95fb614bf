//! Generates the stubs with protox, so that no `protoc` is needed.

use std::{error::Error, fs, path::PathBuf};

use prost::Message;

const PACKAGES: [&str; 4] = ["sidework/v1", "sidework/keeper/v1", "sidework/runner/v1", "sidework/subagent/v1"];

fn files(packages: &[&str]) -> Result<Vec<PathBuf>, Box<dyn Error>> {
    let mut files = Vec::new();
    for package in packages {
        for entry in fs::read_dir(package)? {
            files.push(entry?.path());
        }
    }
    files.sort();
    Ok(files)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=sidework");
    let mut descriptors = protox::compile(files(&PACKAGES)?, ["."])?;
    // The well-known types' comments are most of the set, and nobody reads them here.
    for file in descriptors.file.iter_mut().filter(|file| file.package().starts_with("google")) {
        file.source_code_info = None;
    }
    fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        // Ordered maps give a request one encoding, so that a repeat can be recognised by its digest.
        .btree_map(".")
        .bytes(".sidework.v1")
        .bytes(".sidework.runner")
        .use_arc_self(true)
        .build_transport(false)
        .compile_fds(descriptors)?;
    Ok(())
}
