use std::{env, fs};

#[test]
fn the_operator_page_is_current() {
    let (path, page) = (concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operators.md"), qfuse::operator_catalog());
    if env::var_os("UPDATE").is_some() {
        fs::write(path, &page).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page, "docs/operators.md is stale; run this test with UPDATE=1");
}
