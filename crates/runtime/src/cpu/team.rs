//! Runs the tasks of one step on the calling thread and on helpers from a rayon pool.
//!
//! A step can be over in a few microseconds, less than rayon takes to hand out work. So a helper, once started, stays
//! for the following steps and goes back to the pool, to sleep, only after a short idle time. The caller never waits for
//! a helper that has not joined a step, so a busy machine slows a call down but cannot stall it.
//! A thread that has to wait spends the time fetching its share of the next weights.

use super::Scratch;
use anyhow::Result;
use qfuse_kernels::{Buffer, memory::Errand};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const LINGER: Duration = Duration::from_micros(100);
const SPINS_BETWEEN_CHECKS: u32 = 256;
/// What a waiting thread fetches at most, so that its cache keeps the last results too.
const MOST_FETCHED: usize = 256 << 10;

// The state counts the helpers inside a step in its low bits, and the steps so far in its high ones.
const OPEN: u64 = 1 << 16;
const INSIDE: u64 = OPEN - 1;
const ONE_STEP: u64 = OPEN << 1;

/// The helper threads of a session.
pub(crate) struct Threads {
    count: usize,
    pool: Option<Arc<ThreadPool>>,
}

impl Threads {
    pub fn new(count: usize) -> Result<Self> {
        let builder = ThreadPoolBuilder::new().num_threads(count - 1).thread_name(|index| format!("qfuse-{index}"));
        Ok(Self { count, pool: (count > 1).then(|| builder.build()).transpose()?.map(Arc::new) })
    }
}

/// What a task is given: kernel scratch, and room for a block of rows that never leaves its thread.
#[derive(Default)]
pub(crate) struct Local {
    pub scratch: Scratch,
    pub block: Buffer,
}

#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Member {
    /// How many tasks have been taken from this member's share.
    taken: Apart<AtomicUsize>,
    present: Apart<AtomicBool>,
    local: Mutex<Local>,
}

struct Job<'a> {
    tasks: usize,
    body: &'a (dyn Fn(usize, &mut Local) + Sync),
    errand: Errand,
}

struct Shared {
    state: AtomicU64,
    /// Points into the caller's stack, and is valid while the step is open or a helper is inside it.
    job: AtomicPtr<()>,
    members: Apart<Vec<Member>>,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

/// The threads of one call.
pub(crate) struct Team {
    shared: Arc<Shared>,
    pool: Option<Arc<ThreadPool>>,
    errand: Mutex<Errand>,
}

fn wait(errand: &mut Errand) {
    if !errand.turn() {
        std::hint::spin_loop();
    }
}

impl Shared {
    /// Works through this member's own share of the tasks, whose data its cache may hold, and then through the others'.
    /// Gives what the member can do next.
    fn work(&self, member: usize, job: &Job) -> Errand {
        let members = &self.members.0;
        let mut local = members[member].local.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (member..members.len()).chain(0..member) {
                let [start, end] = [owner, owner + 1].map(|owner| (owner * job.tasks).div_ceil(members.len()));
                let taken = &members[owner].taken.0;
                while start + taken.load(Relaxed) < end {
                    let task = start + taken.fetch_add(1, Relaxed);
                    if task < end {
                        (job.body)(task, &mut local);
                    }
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
        job.errand.part(member, members.len(), MOST_FETCHED)
    }

    fn help(&self, member: usize) {
        let (mut finished, mut spins, mut idle_since, mut errand) = (u64::MAX, 0u32, None, Errand::default());
        loop {
            let state = self.state.load(Acquire);
            if state & OPEN != 0 && state / ONE_STEP != finished {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: the step was open, and its caller does not return until this helper has left it.
                    errand = self.work(member, unsafe { &*self.job.load(Relaxed).cast::<Job>() });
                    self.state.fetch_sub(1, Release);
                    (finished, idle_since) = (state / ONE_STEP, None);
                }
                continue;
            }
            wait(&mut errand);
            spins = spins.wrapping_add(1);
            if spins.is_multiple_of(SPINS_BETWEEN_CHECKS)
                && idle_since.get_or_insert_with(Instant::now).elapsed() > LINGER
            {
                return self.members.0[member].present.0.store(false, Release);
            }
        }
    }
}

impl Team {
    pub fn new(threads: &Threads) -> Self {
        let members = Apart((0..threads.count).map(|_| Member::default()).collect());
        let shared = Shared { state: AtomicU64::new(0), job: AtomicPtr::default(), members, panic: Mutex::default() };
        Self { shared: Arc::new(shared), pool: threads.pool.clone(), errand: Mutex::default() }
    }

    /// Names the weights that come after the steps that run from now on.
    pub fn foresee(&self, weights: Errand) {
        *self.errand.lock().unwrap_or_else(PoisonError::into_inner) = weights;
    }

    pub fn threads(&self) -> usize {
        self.shared.members.0.len()
    }

    /// Calls `body` once for each task. It must not itself use the team.
    pub fn run(&self, tasks: usize, body: &(dyn Fn(usize, &mut Local) + Sync)) {
        let (shared, members) = (&self.shared, &self.shared.members.0);
        let Some(pool) = self.pool.as_ref().filter(|_| tasks > 1) else {
            let mut local = members[0].local.lock().unwrap_or_else(PoisonError::into_inner);
            return (0..tasks).for_each(|task| body(task, &mut local));
        };
        let job = Job { tasks, body, errand: self.errand.lock().unwrap_or_else(PoisonError::into_inner).clone() };
        members.iter().for_each(|member| member.taken.0.store(0, Relaxed));
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        let before = shared.state.fetch_add(ONE_STEP + OPEN, AcqRel);
        assert_eq!(before % ONE_STEP, 0, "a team runs one step at a time");
        for (index, member) in members.iter().enumerate().take(tasks).skip(1) {
            if !member.present.0.load(Acquire) {
                member.present.0.store(true, Relaxed);
                let shared = shared.clone();
                pool.spawn(move || shared.help(index));
            }
        }
        let mut errand = shared.work(0, &job);
        let (mut state, mut spins) = (shared.state.fetch_and(!OPEN, AcqRel), 0u32);
        while state & INSIDE != 0 {
            spins = spins.wrapping_add(1);
            // The helper may be waiting for this very core.
            if spins.is_multiple_of(SPINS_BETWEEN_CHECKS) {
                std::thread::yield_now()
            } else {
                wait(&mut errand)
            }
            state = shared.state.load(Acquire);
        }
        if let Some(panic) = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            resume_unwind(panic);
        }
    }
}
