//! The commands of an executable.

use crate::{BenchArgs, Format, MachineArgs, RunArgs, ServeArgs, exit, print};
use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, FromArgMatches, Parser, ValueEnum};
use itertools::Itertools;
use qfuse_ir::{Model, Padding, qf};
use qfuse_measure::timing::{Compiled, race};
use qfuse_measure::{Machine, bench::Bench, report::Report, table};
use qfuse_runtime::{Cpu, Fallback};
use std::process::ExitCode;

/// A model compiled by qfuse.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the model on arrays or texts
    Run {
        #[command(flatten)]
        arguments: RunArgs,
        #[command(flatten)]
        machine: MachineArgs,
    },
    /// Answer one JSON request a line on standard input
    Serve {
        #[command(flatten)]
        arguments: ServeArgs,
        #[command(flatten)]
        machine: MachineArgs,
    },
    /// Time the model
    Bench {
        #[command(flatten)]
        arguments: BenchArgs,
        #[command(flatten)]
        machine: MachineArgs,
    },
    /// List the model's kernels
    Report {
        #[arg(long, value_enum, default_value = "text")]
        format: ReportFormat,
        #[command(flatten)]
        machine: MachineArgs,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum ReportFormat {
    Text,
    Json,
    /// The compiled graph, one node a line
    Graph,
}

/// What the model takes and gives, for `--help`.
fn interface(Model { graph, text, .. }: &Model) -> String {
    let inputs = graph.inputs().map(|(_, port)| ["input".into(), port.name.clone(), port.ty.to_string()]);
    let outputs = graph.outputs.iter().map(|(name, value)| ["output".into(), name.clone(), graph[*value].to_string()]);
    let ports = table(["Model:", "name", "type"], &[], inputs.chain(outputs));
    let text =
        text.iter().map(|text| format!("It takes texts of up to {} tokens: run --text \"...\"", text.max_tokens));
    [ports].into_iter().chain(text).join("\n\n")
}

fn execute(fallback: Option<&'static dyn Fallback>) -> Result<()> {
    let own = std::env::current_exe().context("cannot find this program's own file")?;
    ensure!(qf::is_qf(&own), "this program holds no model; `qfuse compile --executable` adds one");
    let mut model = qf::load(&own)?;
    let help = interface(&model);
    let parser = Command::command().about("A model compiled by qfuse").after_help(&help);
    let command = Command::from_arg_matches(&parser.mut_subcommands(|each| each.after_help(&help)).get_matches())?;
    let (Command::Run { machine, .. }
    | Command::Serve { machine, .. }
    | Command::Bench { machine, .. }
    | Command::Report { machine, .. }) = &command;
    if machine.keep_padding {
        model.graph.padding = Padding::Keep;
    }
    let machine = machine.machine().map(|machine| Machine { cpu: Cpu { fallback, ..machine.cpu }, ..machine })?;
    match command {
        Command::Run { arguments, .. } => arguments.run(&own, machine, || Ok(model)),
        Command::Serve { arguments, .. } => arguments.serve(model, machine),
        Command::Report { format, .. } => match format {
            ReportFormat::Text => Format::Text.print(&Report::for_target(&model, machine)),
            ReportFormat::Json => Format::Json.print(&Report::for_target(&model, machine)),
            ReportFormat::Graph => print(model.graph.to_string().trim_end()),
        },
        Command::Bench { arguments, .. } => {
            let batches = arguments.inputs.get().batches(&model.graph, model.text.as_ref())?;
            let feeds: Vec<_> = batches.map_ok(|(_, feed)| feed).try_collect()?;
            let variants = race(&mut [&mut Compiled::open("fused", &model.graph, &feeds, machine)?])?;
            arguments.format.print(&Bench::new(variants, &feeds, machine))
        }
    }
}

pub fn main(fallback: Option<&'static dyn Fallback>) -> ExitCode {
    exit(execute(fallback))
}
