// DEV
use qfuse_ir::*;
use qfuse_runtime::*;
pub struct Dry(pub Graph, pub Session, pub crate::Cuda, pub u32);
impl Backend for Dry {
    fn run(&self, inputs: &[TensorView], _: &[usize], take: &mut dyn FnMut(Output)) -> anyhow::Result<()> {
        use rayon::prelude::*;
        use itertools::Itertools;
        let feed: Vec<_> = self.1.inputs().iter().zip(inputs).map(|(port, view)| (port.name.clone(), view.to_tensor())).collect();
        let kernels = self.2.kernels(&self.0, &feed, crate::Card { capability: self.3, multiprocessors: 132 })?;
        if let Ok(dir) = std::env::var("QFUSE_DUMP") {
            eprintln!("{}", kernels.iter().map(|kernel| kernel.name).join(" "));
            for kernel in &kernels { std::fs::write(format!("{dir}/{}-{}.cu", kernel.name, &blake3::hash(kernel.source.as_bytes()).to_hex()[..8]), &kernel.source)?; }
        } else {
            kernels.into_iter().unique().collect_vec().par_iter().try_for_each(|kernel| crate::compile(kernel, self.3).map(drop))?;
        }
        self.1.run(&feed)?.iter().for_each(|(_, tensor)| take(Output::Borrowed(tensor.view())));
        Ok(())
    }
    fn profile(&self, _: &[TensorView]) -> anyhow::Result<Profile> { Ok(Profile::default()) }
}
