//! The list of commands in the manual is the table's.

use std::fs;

const START: &str = "<!-- commands -->\n";
const END: &str = "<!-- /commands -->";

/// `UPDATE_DOCS=1` rewrites the list.
#[test]
fn the_manual_lists_the_tables_commands() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/admin.md");
    let manual = fs::read_to_string(path).unwrap();
    let before = manual.split_once(START).unwrap().0;
    let after = manual.split_once(END).unwrap().1;
    let expected = format!("{before}{START}{}{END}{after}", weirgate::admin::command_list());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, &expected).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == expected, "run UPDATE_DOCS=1 cargo test --test admin manual");
}
