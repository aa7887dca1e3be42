use qfuse::{Cpu, Options, Quantize, Session, load};
use qfuse_tests::{ENCODER, feed};
use std::alloc::{GlobalAlloc, Layout, System};
use std::{cell::Cell, num::NonZero};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_session_allocates_nothing_even_for_new_smaller_shapes() {
    for (quantize, no_fuse) in [(None, false), (None, true), (Some(Quantize::Int8), false)] {
        let graph = load(ENCODER, &Options { quantize, no_fuse, ..Options::default() }).unwrap().graph;
        let session = Session::new(&graph, Cpu::new(None, NonZero::new(1))).unwrap();
        let allocations = [(4, 30), (4, 30), (3, 21), (1, 1)].map(|(batch, length)| {
            let mut feed = feed(&graph, batch, length);
            feed[1].1 = qfuse::Tensor::new(feed[1].1.shape(), vec![1i64; feed[1].1.count()]);
            let inputs: Vec<_> = feed.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect();
            let before = ALLOCATIONS.get();
            session.run_with(&inputs, None, |_| {}).unwrap();
            ALLOCATIONS.get() - before
        });
        assert!(allocations[0] > 0 && allocations[1..] == [0; 3], "{allocations:?}");
    }
}
