//! The calls to the CUDA driver.

use crate::array::{Array, Memory};
use crate::launch::{Argument, Kernel, Launch};
use crate::{Card, nvrtc};
use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, DriverError, result};
use itertools::Itertools;
use rayon::prelude::*;
use std::{collections::HashMap, ffi::CString, ptr::null_mut, sync::Arc};

/// A stream on the first visible GPU, with the kernels that have been loaded for it.
pub(crate) struct Device {
    pub card: Card,
    stream: Arc<CudaStream>,
    functions: HashMap<Kernel, Function>,
}

struct Function {
    module: sys::CUmodule,
    handle: sys::CUfunction,
    shared_bytes: i32,
}

// SAFETY: the driver's handles may be used from any thread that has bound their context, as `Device::enter` does.
unsafe impl Send for Function {}

/// Memory on the card.
pub(crate) struct Allocation {
    pub address: u64,
    pub size: usize,
    context: Arc<CudaContext>,
}

/// Memory of the host that the card copies to and from at full speed.
pub(crate) struct Pinned {
    pointer: *mut u8,
    size: usize,
    context: Arc<CudaContext>,
}

// SAFETY: it owns its memory.
unsafe impl Send for Pinned {}

pub(crate) struct Captured(CudaGraph);

// SAFETY: a graph may move between threads, so long as they do not use it at once.
unsafe impl Send for Captured {}

/// A launch with its arguments filled in.
pub(crate) struct Bound {
    kernel: Kernel,
    sizes: [u32; 3],
    params: Vec<u8>,
}

fn out_of_memory(error: DriverError, what: &str, bytes: usize) -> anyhow::Error {
    if error.0 != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        return error.into();
    }
    let (free, total) = result::mem_get_info().unwrap_or_default();
    anyhow!(
        "too little memory: {} MiB are needed {what}, and the GPU has {} of {} MiB free. Use a smaller batch, quantize \
         the model, or stop other programs on the GPU",
        bytes.div_ceil(1 << 20),
        free >> 20,
        total >> 20
    )
}

impl Device {
    pub fn open() -> Result<Self> {
        // SAFETY: loading the driver runs only its own initialisers. cudarc would panic without it.
        let has_driver = unsafe { sys::is_culib_present() };
        ensure!(has_driver, "no NVIDIA driver (libcuda) was found. Install one, or use the CPU target");
        let context = CudaContext::new(0).context(
            "the NVIDIA driver offers no usable GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU target",
        )?;
        let ((major, minor), mut driver) = (context.compute_capability()?, 0);
        ensure!(major >= 8, "{} has compute capability {major}.{minor}, and qfuse needs 8.0", context.name()?);
        // SAFETY: the pointer is valid.
        unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
        let (driver, [compiler, _]) = (driver / 1000, nvrtc::version()?);
        ensure!(
            driver >= compiler,
            "the driver is for CUDA {driver}, and cannot run what NVRTC {compiler} compiles. Update the driver"
        );
        let multiprocessors = context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let card = Card { capability: (10 * major + minor) as u32, multiprocessors: multiprocessors as usize };
        Ok(Self { card, stream: context.new_stream()?, functions: HashMap::new() })
    }

    /// Must come before a thread's other calls.
    pub fn enter(&self) -> Result<()> {
        Ok(self.stream.context().bind_to_thread()?)
    }

    pub fn allocate(&self, size: usize, purpose: &str) -> Result<Allocation> {
        // SAFETY: the context is bound. An empty array still has an address that can be read.
        let address =
            unsafe { result::malloc_sync(size.max(256)) }.map_err(|error| out_of_memory(error, purpose, size))?;
        Ok(Allocation { address, size, context: self.stream.context().clone() })
    }

    pub fn pin(&self, size: usize) -> Result<Pinned> {
        let failure = || format!("cannot pin {} MiB of the host's memory for copies", size >> 20);
        // SAFETY: the context is bound, and the new memory is filled before anything can read it.
        unsafe {
            let pointer = result::malloc_host(size.max(1), 0).with_context(failure)?.cast::<u8>();
            pointer.write_bytes(0, size);
            Ok(Pinned { pointer, size, context: self.stream.context().clone() })
        }
    }

    /// # Safety
    /// The card has this much memory at `address`, and `bytes` stay as they are until [`Self::finish`].
    pub unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { result::memcpy_htod_async(address, bytes, self.stream.cu_stream()) }?)
    }

    /// # Safety
    /// As for [`Self::upload`], and `bytes` are not read until then.
    pub unsafe fn download(&self, bytes: &mut [u8], address: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { result::memcpy_dtoh_async(bytes, address, self.stream.cu_stream()) }?)
    }

    pub fn finish(&self) -> Result<()> {
        self.stream.synchronize().context("the GPU failed")
    }

    /// Compiles, side by side, the kernels that are new.
    pub fn load(&mut self, launches: &[Launch]) -> Result<()> {
        let new = launches.iter().map(Launch::kernel).filter(|kernel| !self.functions.contains_key(kernel));
        let (new, capability) = (new.unique().collect_vec(), self.card.capability);
        let binaries: Result<Vec<_>> = new.par_iter().map(|kernel| nvrtc::compile(kernel, capability)).collect();
        for (kernel, binary) in new.into_iter().zip(binaries?) {
            let (name, mut shared_bytes) = (CString::new(format!("{}_kernel", kernel.name))?, [0i32]);
            // SAFETY: the binary is NVRTC's, and `shared_bytes`, where a kernel has it, is one int.
            let (module, handle) = unsafe {
                let module =
                    result::module::load_data(binary.as_ptr().cast()).context("the driver refused a kernel")?;
                let (handle, mut address) = (result::module::get_function(module, name)?, 0);
                if sys::cuModuleGetGlobal_v2(&mut address, null_mut(), module, c"shared_bytes".as_ptr())
                    .result()
                    .is_ok()
                {
                    self.download(bytemuck::cast_slice_mut(&mut shared_bytes), address)?;
                    self.finish()?;
                }
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                result::function::set_function_attribute(handle, limit, shared_bytes[0])?;
                (module, handle)
            };
            self.functions.insert(kernel, Function { module, handle, shared_bytes: shared_bytes[0] });
        }
        Ok(())
    }

    /// Records launches of loaded kernels as a graph.
    ///
    /// # Safety
    /// Their memory must outlive it.
    pub unsafe fn capture<'a>(&self, mut launches: impl Iterator<Item = &'a Bound>) -> Result<Captured> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let recorded = launches.try_for_each(|launch| self.record(launch).with_context(|| launch.kernel.name));
        let graph =
            self.stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        recorded.context("the driver refused a launch")?;
        Ok(Captured(graph?.context("the driver recorded nothing")?))
    }

    fn record(&self, Bound { kernel, sizes: [blocks, threads, cluster], params }: &Bound) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        let function = &self.functions[kernel];
        let attribute = |id, first_words: [u32; 3]| {
            // SAFETY: an attribute is plain data, and its value is a union of 64 bytes.
            unsafe {
                let mut attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value: std::mem::zeroed() };
                (&raw mut attribute.value).cast::<[u32; 3]>().write(first_words);
                attribute
            }
        };
        let mut attributes = vec![];
        if self.card.capability >= 90 {
            attributes.push(attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0]));
        }
        if *cluster > 1 {
            attributes.push(attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [*cluster, 1, 1]));
        }
        let config = sys::CUlaunchConfig {
            gridDimX: *blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: *threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes as u32,
            hStream: self.stream.cu_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut arguments = [params.as_ptr().cast_mut().cast()];
        // SAFETY: the one argument was laid out together with the kernel's `Params`, and the driver copies it.
        Ok(unsafe { sys::cuLaunchKernelEx(&config, function.handle, arguments.as_mut_ptr(), null_mut()) }.result()?)
    }
}

impl Launch {
    pub fn bind(&self, address_of: impl Fn(&Memory) -> u64) -> Result<Bound> {
        // A struct is padded to its alignment, which is at most that of a map.
        let mut params = vec![0; self.size.next_multiple_of(64)];
        for (offset, argument) in &self.arguments {
            let bytes = match argument {
                Argument::Bytes(bytes) => bytes.clone(),
                Argument::Pointer(memory, first) => address_of(memory).wrapping_add(*first as u64).to_ne_bytes().into(),
                Argument::Map(array, tile) => tensor_map(array, address_of(&array.memory), *tile)?,
            };
            params[*offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(Bound {
            kernel: self.kernel(),
            sizes: [self.blocks, self.threads, self.cluster].map(|size| size as u32),
            params,
        })
    }
}

/// Describes an array of 8-bit or 16-bit elements to the copy engine, with its tiles swizzled.
fn tensor_map(array: &Array, address: u64, [rows, columns]: [usize; 2]) -> Result<Vec<u8>> {
    use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
    let size = array.dtype.size();
    let sizes = array.shape.iter().rev().map(|&size| size as u64).collect_vec();
    let strides = array.strides.iter().rev().skip(1).map(|&stride| stride as u64 * size as u64).collect_vec();
    let swizzle = match columns * size {
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        128 => CU_TENSOR_MAP_SWIZZLE_128B,
        bytes => bail!("a tile has rows of {bytes} bytes"),
    };
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: the lists are long enough for a rank of 2 or 3, and the driver only fills the map.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            if size == 1 { CU_TENSOR_MAP_DATA_TYPE_UINT8 } else { CU_TENSOR_MAP_DATA_TYPE_UINT16 },
            array.rank() as u32,
            address as *mut _,
            sizes.as_ptr(),
            strides.as_ptr(),
            [columns as u32, rows as u32, 1].as_ptr(),
            [1; 3].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .result()
    .context("the driver refused a tensor map")?;
    Ok(bytemuck::bytes_of(&map.opaque).into())
}

impl Captured {
    pub fn start(&self) -> Result<()> {
        Ok(self.0.launch()?)
    }
}

impl Pinned {
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it owns this much initialised memory.
        unsafe { std::slice::from_raw_parts_mut(self.pointer, self.size) }
    }
}

// After a failure of the GPU these calls fail too, and there is nothing left to do about it.

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it owns the memory, and the driver waits for work that uses it.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_sync(self.address) });
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: as above.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_host(self.pointer.cast()) });
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        for function in self.functions.values().filter(|_| self.enter().is_ok()) {
            // SAFETY: every call has finished, and the graphs that name the kernel are gone.
            _ = unsafe { result::module::unload(function.module) };
        }
    }
}
