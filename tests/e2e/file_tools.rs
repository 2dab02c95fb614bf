//! Read, Write, Edit, Glob and Grep.

use std::os::unix::fs::PermissionsExt;

use crate::prelude::*;

#[tokio::test]
async fn files_are_written_read_in_parts_and_edited_keeping_their_form() {
    let server = Server::start().await;
    server.tool_ok("Write", json!({ "file_path": "a/b/run.sh", "content": "\u{feff}one\r\ntwo\r\ntwo\r\n" })).await;
    server.git("chmod 750 a/b/run.sh");
    assert_eq!(
        server.tool_ok("Read", json!({ "file_path": "a/b/run.sh", "limit": 2 })).await,
        "     1\tone\n     2\ttwo\n[more follows; go on with offset 3]"
    );
    let edit = |old: &str, new: &str, all: bool| json!({ "file_path": server.work("a/b/run.sh"), "old_string": old, "new_string": new, "replace_all": all });
    assert_has!(server.tool_error("Edit", edit("two", "2", false)).await, "2 times");
    assert_has!(server.tool_error("Edit", edit("three", "3", false)).await, "is not in");
    server.tool_ok("Edit", edit("one\ntwo", "1\n1.5\ntwo", false)).await;
    server.tool_ok("Edit", edit("two", "$0", true)).await;
    assert_eq!(server.read("a/b/run.sh"), "\u{feff}1\r\n1.5\r\n$0\r\n$0\r\n");
    assert_eq!(std::fs::metadata(server.work("a/b/run.sh")).unwrap().permissions().mode() & 0o777, 0o750);

    server.git("mkfifo pipe; printf 'a\\0b' > binary");
    for (file_path, cause) in [("pipe", "not a regular file"), ("binary", "not UTF-8"), ("missing", "No such file")] {
        assert_has!(server.tool_error("Read", json!({ "file_path": file_path })).await, cause);
    }
}

#[tokio::test]
async fn searches_honour_gitignore_and_their_options() {
    let server = Server::start().await;
    for (path, text) in [
        ("src/a.rs", "fn one() {}\r\nfn Two() {}\r\n"),
        ("src/deep/b.py", "def two(): pass\n"),
        ("built/c.rs", "fn two() {}\n"),
        (".gitignore", "built\n"),
    ] {
        server.write(path, text);
    }
    assert_eq!(server.tool_ok("Glob", json!({ "pattern": "**/*.rs" })).await, "src/a.rs");
    assert_eq!(server.tool_ok("Glob", json!({ "pattern": "*/*.py", "path": "src" })).await, "src/deep/b.py");
    let cases = [
        (json!({ "pattern": "two" }), "src/deep/b.py\n"),
        (
            json!({ "pattern": "two", "-i": true, "type": "rust", "output_mode": "content", "-B": 1 }),
            "src/a.rs-1-fn one() {}\nsrc/a.rs:2:fn Two() {}\n",
        ),
        (json!({ "pattern": r"\{\}$", "glob": "src/*.rs", "output_mode": "count" }), "src/a.rs:2\n"),
        (json!({ "pattern": "one.*Two", "multiline": true }), "src/a.rs\n"),
        (
            json!({ "pattern": "fn", "output_mode": "content", "head_limit": 1, "-n": false }),
            "src/a.rs:fn one() {}\n[more matches follow; narrow the search]",
        ),
    ];
    for (arguments, expected) in cases {
        assert_eq!(server.tool_ok("Grep", arguments).await, expected);
    }
    assert_has!(server.tool_error("Grep", json!({ "pattern": "(" })).await, "unclosed");
}

#[tokio::test]
async fn no_path_or_link_leads_out_of_the_workspace_or_into_the_state_folder() {
    let mut server = Server::prepare("");
    server.state = server.work("state");
    let server = server.launched().await;
    server.git("echo secret > ../home/file; ln -s ../home out; ln -s ../home/file link; ln -s ../home/new dangling; echo inside > real; ln -s $PWD/real inner");
    for path in [
        "../home/file",
        server.root.join("home/file").to_str().unwrap(),
        "out/file",
        "out/new",
        "link",
        "dangling",
        "missing/../../home/new",
        "state/token",
    ] {
        server.tool_error("Read", json!({ "file_path": path })).await;
        server.tool_error("Write", json!({ "file_path": path, "content": "x" })).await;
        server.tool_error("Grep", json!({ "pattern": ".", "path": path })).await;
    }
    assert_eq!(server.tool_ok("Grep", json!({ "pattern": "." })).await, "real\n");
    assert_eq!(server.tool_ok("Glob", json!({ "pattern": "*/*" })).await, "No files match.");
    assert_eq!((server.read("../home/file").as_str(), server.work("../home/new").exists()), ("secret\n", false));
    assert_has!(server.tool_ok("Read", json!({ "file_path": "inner" })).await, "inside");
}
