use crate::Output;
use anyhow::Result;
use qfuse_ir::TensorView;
use std::{any::Any, time::Duration};

/// Runs one graph. The inputs have been checked, and are in the graph's order.
pub trait Backend: Any + Send + Sync {
    /// Passes the outputs with these indices to `take`, in this order.
    fn run(&self, inputs: &[TensorView], outputs: &[usize], take: &mut dyn FnMut(Output)) -> Result<()>;

    fn profile(&self, inputs: &[TensorView]) -> Result<Profile>;
}

/// Where the time of one call goes.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub spans: Vec<Span>,
    /// How long a GPU works on the call, without the copies to it and from it.
    pub device: Option<Duration>,
}

/// The work of one node, or of one of its launches on a GPU.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its index in the graph.
    pub node: usize,
    pub launch: Option<&'static str>,
    pub time: Duration,
}
