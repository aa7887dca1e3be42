//! One launch of a kernel. Building it writes the kernel's constants and its `Params` together with the arguments, so
//! the two cannot disagree. No text from a model enters the source.

use crate::array::{Array, Memory};
use qfuse_ir::DType;
use std::fmt::Display;

/// The source of one kernel. Sizes are arguments, so few shapes need a kernel of their own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// That of its template.
    pub name: &'static str,
    pub source: String,
}

pub(crate) enum Argument {
    Bytes(Vec<u8>),
    /// With an offset in bytes.
    Pointer(Memory, isize),
    /// For the copy engine: an array, and the rows and columns of one copy.
    Map(Array, [usize; 2]),
}

pub(crate) struct Launch {
    pub name: &'static str,
    pub blocks: usize,
    pub threads: usize,
    pub cluster: usize,
    /// Each with its offset in `Params`.
    pub arguments: Vec<(usize, Argument)>,
    pub size: usize,
    /// The node of the stage that it works for.
    pub node: usize,
    constants: String,
    fields: String,
}

pub(crate) fn type_name(dtype: DType) -> String {
    if dtype == DType::Bool { "flag".into() } else { dtype.to_string() }
}

impl Launch {
    pub fn new(name: &'static str, blocks: usize, threads: usize) -> Self {
        let (arguments, constants, fields) = Default::default();
        Self { name, blocks, threads, cluster: 1, arguments, size: 0, node: 0, constants, fields }
    }

    pub fn kernel(&self) -> Kernel {
        let Self { name, constants, fields, .. } = self;
        let source = format!(
            "#include \"numbers.cuh\"\n#define NAME {name}_kernel\n{constants}\
             struct Params {{\n{fields}}};\n#include \"{name}.cu\"\n"
        );
        Kernel { name, source }
    }

    pub fn memories(&self) -> impl Iterator<Item = &Memory> {
        self.arguments.iter().filter_map(|(_, argument)| match argument {
            Argument::Pointer(memory, _) | Argument::Map(Array { memory, .. }, _) => Some(memory),
            Argument::Bytes(_) => None,
        })
    }

    pub fn code(mut self, line: impl Display) -> Self {
        self.constants += &format!("{line}\n");
        self
    }

    pub fn constant(self, name: &str, value: impl Display) -> Self {
        self.code(format_args!("constexpr auto {name} = {value};"))
    }

    /// For what the template has yet to declare, such as a function or a member of an enum.
    pub fn define(self, name: &str, text: impl Display) -> Self {
        self.code(format_args!("#define {name} {text}"))
    }

    pub fn alias(self, name: &str, dtype: DType) -> Self {
        self.code(format_args!("using {name} = {};", type_name(dtype)))
    }

    fn field(mut self, declaration: String, [size, alignment]: [usize; 2], argument: Argument) -> Self {
        let offset = self.size.next_multiple_of(alignment);
        self.fields += &format!("  {declaration};\n");
        self.arguments.push((offset, argument));
        Self { size: offset + size, ..self }
    }

    /// No array has 2³¹ elements, so sizes and strides fit.
    pub fn int(self, name: &str, value: usize) -> Self {
        self.field(format!("int {name}"), [4, 4], Argument::Bytes((value as i32).to_ne_bytes().into()))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.field(format!("float {name}"), [4, 4], Argument::Bytes(value.to_ne_bytes().into()))
    }

    pub fn list(self, name: &str, values: &[isize]) -> Self {
        let bytes = values.iter().flat_map(|&value| (value as i64).to_ne_bytes()).collect();
        self.field(format!("i64 {name}[{}]", values.len()), [8 * values.len(), 8], Argument::Bytes(bytes))
    }

    pub fn pointer<'a>(self, name: &str, array: impl Into<Option<&'a Array>>) -> Self {
        let (element, argument) = match array.into() {
            Some(array) => {
                let offset = array.first * array.dtype.size() as isize;
                (type_name(array.dtype), Argument::Pointer(array.memory.clone(), offset))
            }
            None => ("absent".into(), Argument::Bytes(vec![])),
        };
        self.field(format!("{element}* {name}"), [8, 8], argument)
    }

    pub fn map(self, name: &str, array: &Array, tile: [usize; 2]) -> Self {
        self.field(format!("TensorMap {name}"), [128, 64], Argument::Map(array.clone(), tile))
    }

    pub fn unused_map(self, name: &str) -> Self {
        self.field(format!("TensorMap {name}"), [128, 64], Argument::Bytes(vec![]))
    }

    /// Writes the function for one form of Hopper's warpgroup product. Its left operand is a descriptor of shared
    /// memory, or four registers.
    pub fn wgmma(self, name: &str, columns: usize, [a, b]: [DType; 2], in_registers: bool) -> Self {
        let ptx = |dtype: DType| if dtype == DType::I8 { "s8".into() } else { dtype.to_string() };
        let (sum, ptx_sum, binding, signs) =
            if a.is_integer() { ("int", "s32", "+r", "") } else { ("float", "f32", "+f", ", 1, 1") };
        let transposes = if a.size() == 1 {
            ""
        } else if in_registers {
            ", 0"
        } else {
            ", 0, 0"
        };
        let (count, depth) = (columns / 2, 32 / a.size());
        let each = |range: std::ops::Range<usize>, item: &dyn Fn(usize) -> String| {
            range.map(item).collect::<Vec<_>>().join(", ")
        };
        let (sums, bound) =
            (each(0..count, &|i| format!("%{i}")), each(0..count, &|i| format!("\"{binding}\"(sums[{i}])")));
        let (left_type, left, left_bound) = match in_registers {
            true => {
                let registers = each(count + 2..count + 6, &|i| format!("%{i}"));
                ("const u32*", format!("{{{registers}}}"), each(0..4, &|i| format!("\"r\"(a[{i}])")))
            }
            false => ("u64", format!("%{}", count + 2), "\"l\"(a)".into()),
        };
        let (shape, right) = (format!("m64n{columns}k{depth}.{ptx_sum}.{}.{}", ptx(a), ptx(b)), count + 1);
        self.code(format_args!(
            "DEVICE void {name}({sum} (&sums)[{count}], {left_type} a, u64 b, bool accumulate) {{\n  asm volatile(\
             \"{{.reg .pred p; setp.ne.b32 p, %{count}, 0; wgmma.mma_async.sync.aligned.{shape} \
             {{{sums}}}, {left}, %{right}, p{signs}{transposes};}}\" \
             : {bound} : \"r\"(int(accumulate)), \"l\"(b), {left_bound});\n}}"
        ))
    }
}
