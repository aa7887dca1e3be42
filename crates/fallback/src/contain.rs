//! tract panics on some bad input, such as an index out of range. Here that becomes an error.

use anyhow::{Result, anyhow};
use std::panic::{self, AssertUnwindSafe};
use std::{cell::Cell, sync::Once};

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// `work` must leave nothing shared half-changed.
pub fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CONTAINED.get() {
                report(info);
            }
        }));
    });
    let before = IS_CONTAINED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(before);
    outcome.unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        Err(anyhow!("{}", text.or(payload.downcast_ref().copied()).unwrap_or("no reason given")))
    })
}

/// The same for a model of one node, where all but the root of tract's error is about that model.
pub(crate) fn on_one_node<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    contained(work).map_err(|error| anyhow!("tract cannot run it: {}", error.root_cause()))
}
