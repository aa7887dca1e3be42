//! tract panics on some bad input, such as an index out of range. Here that becomes an error.

use anyhow::{Result, bail};
use std::panic::{self, AssertUnwindSafe};
use std::{cell::Cell, sync::Once};

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// `work` must leave nothing shared half-changed.
pub(crate) fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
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
    match outcome {
        Ok(Ok(result)) => Ok(result),
        Ok(Err(error)) => bail!("tract cannot run it: {}", error.root_cause()),
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            bail!("tract cannot run it: {}", text.or(payload.downcast_ref().copied()).unwrap_or("no reason given"))
        }
    }
}
