//! Long jobs, which must leave the interpreter free to notice Ctrl-C.

use pyo3::prelude::*;
use qfuse::Options;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{sync::Mutex, thread, time::Duration};

const BETWEEN_CHECKS: Duration = Duration::from_millis(50);
/// As much as a main thread has.
const STACK: usize = 8 << 20;

/// Runs `job` on threads of its own, since rayon's global pool does not survive a fork. When a signal handler raises,
/// this returns at once, and the job stops at its next check.
pub(crate) fn interruptibly<T: Send + 'static>(
    py: Python,
    options: Options,
    job: impl FnOnce(&Options) -> anyhow::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (interrupt, (sender, receiver)) = (options.interrupt.clone(), mpsc::channel());
    let worker = thread::Builder::new().spawn(move || {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(options.cpu.threads.get()).stack_size(STACK).build();
        _ = sender.send(pool.map_err(Into::into).and_then(|pool| pool.install(|| job(&options))));
    })?;
    let receiver = Mutex::new(receiver);
    loop {
        match py.detach(|| receiver.lock().expect("only this thread takes it").recv_timeout(BETWEEN_CHECKS)) {
            Ok(outcome) => return outcome.map_err(crate::refusal),
            Err(RecvTimeoutError::Timeout) => {
                py.check_signals().inspect_err(|_| interrupt.store(true, Ordering::Relaxed))?;
            }
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(worker.join().expect_err("it sent nothing"))
            }
        }
    }
}
